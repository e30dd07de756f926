"""The prefix tree: which cached data a text can reuse, exact to the token. It lives on the host and touches no tensor.

Nodes may part in the middle of a page, so several can name one. A request locks data by holding its pages in the
allocators, which keeps them from reuse whatever happens to the nodes.
"""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from dsa_runtime.cache.components import Component, Units
from dsa_runtime.memory.paging import PAGE, cdiv

Keys = NDArray[np.int64]


def keys_of(tokens: Sequence[int], looks_ahead: bool) -> Keys:
    """What each cached row depends on. An MTP row `looks_ahead` to the next token, so there is one key fewer."""
    keys = np.frombuffer(array("q", tokens), np.int64)  # of a copy, since an array with a view cannot grow
    return keys[:-1] << 32 | keys[1:] if looks_ahead else keys


def common_length(a: Keys, b: Keys) -> int:
    count = min(len(a), len(b))
    differs = a[:count] != b[:count]
    return int(differs.argmax()) if differs.any() else count


@dataclass(eq=False, repr=False)
class _Node:
    parent: "_Node | None"
    label: Hashable  # under which the parent knows it
    keys: Keys
    end: int
    units: dict[Component, Units]
    children: dict[Hashable, "_Node"] = field(default_factory=dict)

    @property
    def start(self) -> int:
        return self.end - len(self.keys)


@dataclass(frozen=True)
class Hit:
    """A cached prefix of a text.

    `units` stay valid until the next eviction, unless they are held. Copy whatever will be written to.
    """

    length: int
    units: dict[Component, Units]
    reach: int  # how far the keys matched, whatever the components could serve


class RadixTree:
    """Texts by their common prefixes. Each node has a run of tokens, and every component's units for them."""

    def __init__(self, components: Sequence[Component]) -> None:
        """The first component is `Full`. Evicting one from a node also evicts those after it."""
        self.components = list(components)
        self.evictions: Counter[Component] = Counter()  # units that were freed to make room
        self._root = _Node(None, None, np.empty(0, np.int64), 0, {})
        # Nodes with data, least recently used first. In the first component's, a parent follows all its children.
        self._order: dict[Component, OrderedDict[_Node, None]] = {c: OrderedDict() for c in components}

    def match(self, namespace: Hashable, keys: Keys) -> Hit:
        """The longest prefix of `keys` from which every component can go on."""
        path = self._walk(namespace, keys)
        paths = {c: [(node.end, node.units[c]) for node in path] for c in self.components}
        length = reach = path[-1].end if path else 0
        while (shorter := min(c.deepest(steps, length) for c, steps in paths.items())) < length:
            length = shorter
        self._touch(path, length)
        units = {}
        for component, steps in paths.items():
            merged = {
                number: unit for _, node_units in steps for number, unit in node_units.items()
            }  # the deepest page is fullest
            units[component] = {number: merged[number] for number in component.needs(length)}
        return Hit(length, units, reach)

    def insert(self, namespace: Hashable, keys: Keys, units: Mapping[Component, Units]) -> None:
        """Publish what a request holds for `keys`: all of its full pages, and any other units.

        The tree takes those that it lacks, evicted ones included. The request still holds them all.
        """
        path = self._walk(namespace, keys)
        parent = path[-1] if path else self._root
        if is_new := parent.end < len(keys):
            rest = keys[parent.end :].copy()
            label = self._label(parent, namespace, rest[0])
            parent.children[label] = _Node(parent, label, rest, len(keys), {c: {} for c in self.components})
            path.append(parent.children[label])
        for component in self.components:
            offered = units[component]
            for node in path:
                span = component.span(node.start, node.end)
                if len(node.units[component]) < len(span):
                    numbers = min(span, offered.keys(), key=len)
                    self._give(node, component, {n: offered[n] for n in numbers if n in offered and n in span})
        self._touch(path, len(keys))
        if is_new:
            self._share_first_page(path[-1])
            self._merge(parent)

    def demote(self, namespace: Hashable, keys: Keys, component: Component) -> None:
        """Make what a component other than the first has at the end of `keys` the next to be evicted."""
        if (path := self._walk(namespace, keys)) and path[-1] in self._order[component]:
            self._order[component].move_to_end(path[-1], last=False)

    def supersede(self, namespace: Hashable, keys: Keys, start: int) -> None:
        """Let a new text's sliding pages and snapshots from `start` on be evicted first, but for its end and forks."""
        for node in reversed(self._walk(namespace, keys)[:-1]):
            if node.end < start or len(node.children) != 1:
                continue
            for component in self.components[1:]:
                serves_the_end = not node.units[component].keys().isdisjoint(component.needs(len(keys)))
                if node in self._order[component] and not serves_the_end:
                    self._order[component].move_to_end(node, last=False)

    def take(self, component: Component, count: int) -> list[int] | None:
        """New units for a request to hold, evicting as needed. None, with nothing evicted, if too many are held."""
        allocator = component.allocator
        if count > allocator.free + allocator.cached:
            return None
        order = self._order[component]
        passed = 0  # nodes in use
        before = [c.allocator.free for c in self.components]
        while allocator.free < count:
            node = next(iter(order))
            if component is not self.components[0]:
                self._evict_part(node, component)
            elif passed < len(order) and self._in_use(node):
                passed += 1
                self._touch_upwards(node)
            else:  # one in use goes only when the cached pages lie above it, where requests have their own copies
                self._trim(node, count - allocator.free)
        self.evictions.update({c: c.allocator.free - free for c, free in zip(self.components, before, strict=True)})
        return allocator.take(count)

    def flush(self) -> None:
        """Forget everything. Running requests keep what they hold."""
        order = self._order[self.components[0]]
        while order:
            self._remove(next(iter(order)))

    def _label(self, parent: _Node, namespace: Hashable, key: np.int64) -> Hashable:
        return (namespace, int(key)) if parent is self._root else int(key)

    def _walk(self, namespace: Hashable, keys: Keys) -> list[_Node]:
        """The nodes that `keys` run through. Where they leave one, it is split."""
        path = []
        node = self._root
        while node.end < len(keys) and (child := node.children.get(self._label(node, namespace, keys[node.end]))):
            common = common_length(keys[node.end :], child.keys)
            node = child if common == len(child.keys) else self._split(child, common)
            path.append(node)
        return path

    def _split(self, node: _Node, count: int) -> _Node:
        """Make a parent of the node's first `count` keys. The caller touches it, which puts it in order."""
        assert node.parent is not None
        upper = _Node(node.parent, node.label, node.keys[:count].copy(), node.start + count, {})
        node.parent.children[node.label] = upper
        node.parent = upper
        node.label = int(node.keys[count])
        node.keys = node.keys[count:].copy()
        upper.children[node.label] = node
        for component, node_units in node.units.items():
            above, below = (component.span(part.start, part.end) for part in (upper, node))
            upper.units[component] = {}
            self._give(upper, component, {number: unit for number, unit in node_units.items() if number in above})
            self._drop(node, component, [number for number in node_units if number not in below])
        return upper

    def _merge(self, node: _Node) -> None:
        """Fold a node into its only child, so that paths stay short. One with other components ages by itself."""
        full, *others = self.components
        if node.parent is None or len(node.children) != 1 or any(node.units[other] for other in others):
            return
        [child] = node.children.values()
        child.parent = node.parent
        child.label = node.label
        child.keys = np.concatenate([node.keys, child.keys])
        node.parent.children[node.label] = child
        if (shared_page := node.end // PAGE) in node.units[full]:  # the child's copy of it is fuller
            self._drop(node, full, [shared_page])
        child.units[full] |= node.units[full]
        self._order[full].pop(node, None)

    def _share_first_page(self, leaf: _Node) -> None:
        """Let the nodes that end inside a new leaf's first page use it, in place of their less filled copies."""
        full = self.components[0]
        number = leaf.start // PAGE
        node = leaf.parent
        while node is not None and number in node.units.get(full, ()):
            page = leaf.units[full][number]
            full.allocator.cache([page])
            full.allocator.uncache([node.units[full][number]])
            node.units[full][number] = page
            node = node.parent

    def _give(self, node: _Node, component: Component, units: Units) -> None:
        if new := {number: unit for number, unit in units.items() if number not in node.units[component]}:
            node.units[component] |= new
            component.allocator.cache(new.values())
            self._order[component].setdefault(node)

    def _drop(self, node: _Node, component: Component, numbers: list[int]) -> None:
        node_units = node.units[component]
        component.allocator.uncache([node_units.pop(number) for number in numbers])
        if not node_units:
            self._order[component].pop(node, None)

    def _touch(self, path: list[_Node], point: int) -> None:
        """Mark a path as just used. Of the components after the first, that is only what `point` needs."""
        if path:
            self._touch_upwards(path[-1])
        for component in self.components[1:]:
            for node in reversed(path):
                if not node.units[component].keys().isdisjoint(component.needs(point)):
                    self._order[component].move_to_end(node)

    def _touch_upwards(self, node: _Node) -> None:
        order = self._order[self.components[0]]
        while node.parent is not None:
            order.move_to_end(node)
            node = node.parent

    def _in_use(self, node: _Node) -> bool:
        full = self.components[0]
        return full.allocator.is_held(node.units[full][full.span(node.start, node.end)[-1]])

    def _evict_part(self, node: _Node, component: Component) -> None:
        """Evict a component other than the first, beginning with what the node's end does not need.

        After that a leaf goes whole, while other nodes stay without the component.
        """
        unheld = {
            c: [number for number, unit in node.units[c].items() if not c.allocator.is_held(unit)]
            for c in self.components[self.components.index(component) :]
        }
        old = {c: [number for number in numbers if number not in c.needs(node.end)] for c, numbers in unheld.items()}
        if not old[component] and not node.children and not self._in_use(node):
            return self._remove(node)
        evicted = old if old[component] else unheld
        if evicted[component]:
            for other, numbers in evicted.items():
                self._drop(node, other, numbers)
        if node.units[component] and not old[component]:
            self._order[component].move_to_end(node)

    def _trim(self, leaf: _Node, pages: int) -> None:
        """Evict a leaf's last pages."""
        start = leaf.start
        end = (cdiv(leaf.end, PAGE) - pages) * PAGE
        if end <= start:
            return self._remove(leaf)
        leaf.keys = leaf.keys[: end - start]
        leaf.end = end
        for component, node_units in leaf.units.items():
            kept = component.span(start, end)
            self._drop(leaf, component, [number for number in node_units if number not in kept])

    def _remove(self, leaf: _Node) -> None:
        assert leaf.parent is not None and not leaf.children
        del leaf.parent.children[leaf.label]
        for component, node_units in leaf.units.items():
            self._drop(leaf, component, list(node_units))
        self._merge(leaf.parent)
