"""The prefix tree's nodes, and what each tier has of them."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dsa_runtime.cache.components import Component, Units
from dsa_runtime.memory.paging import PAGE

Keys = NDArray[np.int64]


@dataclass(eq=False, repr=False)
class Node:
    """A run of tokens, with every component's units for them."""

    parent: "Node | None"
    label: Hashable  # under which the parent knows it
    keys: Keys
    end: int
    units: dict[Component, Units]
    children: dict[Hashable, "Node"] = field(default_factory=dict)

    @property
    def start(self) -> int:
        return self.end - len(self.keys)


class Tier:
    """The components that lie in one kind of memory, the device's or the host's, and their orders of eviction.

    Along any path from the root, a tier's full pages have no gap. So it has all of a node's pages, or the first few,
    or none, and it has a child's only if it has all of the parent's.
    """

    def __init__(self, components: Sequence[Component]) -> None:
        """The first component is `Full`. Evicting one from a node also evicts those after it."""
        self.components = list(components)
        self.full, *self.others = components
        # Nodes with data, least recently used first. In the first component's, a parent follows all its children.
        self.order: dict[Component, OrderedDict[Node, None]] = {c: OrderedDict() for c in components}

    def has(self, node: Node) -> bool:
        return bool(node.units[self.full])

    def is_leaf(self, node: Node) -> bool:
        return not any(map(self.has, node.children.values()))

    def end_in(self, node: Node) -> int:
        """The position up to which this tier has a node's rows."""
        pages_end = (node.start // PAGE + len(node.units[self.full])) * PAGE
        return max(node.start, min(node.end, pages_end))

    def is_in_use(self, node: Node) -> bool:
        last_page = node.units[self.full][(self.end_in(node) - 1) // PAGE]
        return self.full.allocator.is_held(last_page)

    def give(self, node: Node, component: Component, units: Units) -> None:
        if new := {number: unit for number, unit in units.items() if number not in node.units[component]}:
            node.units[component] |= new
            component.allocator.cache(new.values())
            self.order[component].setdefault(node)

    def drop(self, node: Node, component: Component, numbers: Iterable[int]) -> None:
        node_units = node.units[component]
        component.allocator.uncache([node_units.pop(number) for number in numbers])
        if not node_units:
            self.order[component].pop(node, None)

    def drop_from(self, node: Node, position: int) -> None:
        """Drop all that a node has after a position, which is a page's boundary or lies before the node."""
        for component in self.components:
            numbers = list(node.units[component])
            if position > node.start:
                kept = component.span(node.start, position)
                numbers = [number for number in numbers if number not in kept]
            self.drop(node, component, numbers)

    def touch(self, path: Sequence[Node], point: int) -> None:
        """Mark a path as just used. Of the components after the first, that is only what `point` needs."""
        if path:
            self.touch_upwards(path[-1])
        for component in self.others:
            for node in reversed(path):
                if not node.units[component].keys().isdisjoint(component.needs(point)):
                    self.order[component].move_to_end(node)

    def touch_upwards(self, node: Node) -> None:
        order = self.order[self.full]
        while node.parent is not None:
            if node in order:
                order.move_to_end(node)
            node = node.parent

    def share_first_page(self, node: Node) -> None:
        """Let the nodes that end inside a node's first page use it, in place of their less filled copies."""
        full = self.full
        number = node.start // PAGE
        page = node.units[full][number]
        above = node.parent
        while above is not None and number in above.units.get(full, ()):
            full.allocator.cache([page])
            full.allocator.uncache([above.units[full][number]])
            above.units[full][number] = page
            above = above.parent
