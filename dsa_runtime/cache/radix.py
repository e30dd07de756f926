"""The prefix tree: which cached data a text can reuse, exact to the token. It lives on the host and touches no tensor.

Nodes may part in the middle of a page, so several can name one. A request locks data by holding its pages in the
allocators, which keeps them from reuse whatever happens to the nodes.

The data lies on the device, and with a host tier also in the host's memory. The tiers share the nodes, but each has
components of its own and evicts by itself. A node stays for as long as any tier has some of it.
"""

from array import array
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dsa_runtime.cache.components import Component, Units
from dsa_runtime.cache.nodes import Keys, Node, Tier
from dsa_runtime.memory.paging import PAGE, cdiv


def token_array(tokens: Sequence[int]) -> "array[int]":
    """A copy of token ids in 8 bytes each. They are unsigned, since Python converts those three times as quickly."""
    return array("Q", tokens)


def keys_of(tokens: Sequence[int], looks_ahead: bool) -> Keys:
    """What each cached row depends on. An MTP row `looks_ahead` to the next token, so there is one key fewer."""
    keys = np.frombuffer(token_array(tokens), np.int64)  # of a copy, since an array with a view cannot grow
    return keys[:-1] << 32 | keys[1:] if looks_ahead else keys


def common_length(a: Keys, b: Keys) -> int:
    count = min(len(a), len(b))
    differs = a[:count] != b[:count]
    return int(differs.argmax()) if differs.any() else count


@dataclass(frozen=True)
class Hit:
    """A cached prefix of a text.

    `units` stay valid until the next eviction, unless they are held. Copy whatever will be written to.
    """

    length: int
    units: dict[Component, Units]
    reach: int  # how far the keys matched, in any tier and whatever the components could serve


class RadixTree:
    """Texts by their common prefixes. A method with a `tier` is about the device's, unless it is given another."""

    def __init__(self, components: Sequence[Component], host_components: Sequence[Component] = ()) -> None:
        self.device = Tier(components)
        self.host = Tier(host_components) if host_components else None
        self.evictions: Counter[Component] = Counter()  # units that were freed to make room
        self._tiers = [tier for tier in (self.device, self.host) if tier is not None]
        self._tier_of = {component: tier for tier in self._tiers for component in tier.components}
        self._root = Node(None, None, np.empty(0, np.int64), 0, {})

    @property
    def components(self) -> list[Component]:
        """Those of all tiers."""
        return list(self._tier_of)

    def match(self, namespace: Hashable, keys: Keys, tier: Tier | None = None) -> Hit:
        """The longest prefix of `keys` from which every component of a tier can go on."""
        tier = tier or self.device
        path = self._walk(namespace, keys)
        paths = {c: [(node.end, node.units[c]) for node in path] for c in tier.components}
        length = reach = path[-1].end if path else 0
        while (shorter := min(c.deepest(steps, length) for c, steps in paths.items())) < length:
            length = shorter
        self._touch(path, length)
        units = {}
        for component, steps in paths.items():
            merged: Units = {}
            for _, node_units in steps:  # the deepest copy of a page is the fullest
                merged |= node_units
            units[component] = {number: merged[number] for number in component.needs(length)}
        return Hit(length, units, reach)

    def find(self, namespace: Hashable, keys: Keys, tier: Tier) -> dict[Component, Units]:
        """All of a tier's units along `keys`, but for pages that lack some of their rows."""
        path = self._walk(namespace, keys)
        self._touch(path, len(keys))
        found: dict[Component, Units] = {component: {} for component in tier.components}
        for node in path:
            for component, units in found.items():
                unfinished = component.span(node.end, len(keys)) if node.end < len(keys) else range(0)
                units |= {number: unit for number, unit in node.units[component].items() if number not in unfinished}
        return found

    def insert(
        self, namespace: Hashable, keys: Keys, units: Mapping[Component, Units], tier: Tier | None = None
    ) -> None:
        """Publish what a request holds for `keys`: all of its full pages, and any other units.

        The tree takes those that it lacks, evicted ones included. The request still holds them all.
        """
        tier = tier or self.device
        path = self._walk(namespace, keys)
        parent = path[-1] if path else self._root
        if parent.end < len(keys):
            rest = keys[parent.end :].copy()
            label = self._label(parent, namespace, rest[0])
            parent.children[label] = Node(parent, label, rest, len(keys), {c: {} for c in self._tier_of})
            path.append(parent.children[label])
        new_in_tier = [node for node in path if not tier.has(node)]
        for component in tier.components:
            offered = units[component]
            for node in path:
                span = component.span(node.start, node.end)
                if len(node.units[component]) < len(span):
                    numbers = min(span, offered.keys(), key=len)
                    tier.give(node, component, {n: offered[n] for n in numbers if n in offered and n in span})
        self._touch(path, len(keys))
        for node in new_in_tier:
            tier.share_first_page(node)
            assert node.parent is not None
            self._merge(node.parent)

    def demote(self, namespace: Hashable, keys: Keys, component: Component) -> None:
        """Make what a component other than the first has at the end of `keys` the next to be evicted."""
        order = self._tier_of[component].order[component]
        if (path := self._walk(namespace, keys)) and path[-1] in order:
            order.move_to_end(path[-1], last=False)

    def supersede(self, namespace: Hashable, keys: Keys, start: int) -> None:
        """Let a new text's sliding pages and snapshots from `start` on be evicted first, but for its end and forks."""
        for node in reversed(self._walk(namespace, keys)[:-1]):
            if node.end < start or len(node.children) != 1:
                continue
            for tier in self._tiers:
                for component in tier.others:
                    serves_the_end = not node.units[component].keys().isdisjoint(component.needs(len(keys)))
                    if node in tier.order[component] and not serves_the_end:
                        tier.order[component].move_to_end(node, last=False)

    def take(self, component: Component, count: int) -> list[int] | None:
        """New units for a request to hold, evicting as needed. None, with nothing evicted, if too many are held."""
        allocator = component.allocator
        if count <= allocator.free:
            return allocator.take(count)
        if count > allocator.free + allocator.cached:
            return None
        tier = self._tier_of[component]
        order = tier.order[component]
        passed = 0  # nodes in use
        free_before = {c: c.allocator.free for c in tier.components}
        while allocator.free < count:
            node = next(iter(order))
            if component is not tier.full:
                self._evict_part(tier, node, component)
            elif passed < len(order) and tier.is_in_use(node):
                passed += 1
                tier.touch_upwards(node)
            else:  # one in use goes only when the cached pages lie above it, where requests have their own copies
                kept_pages = cdiv(tier.end_in(node), PAGE) - (count - allocator.free)
                self._evict_from(tier, node, kept_pages * PAGE)
        self.evictions.update({c: c.allocator.free - free for c, free in free_before.items()})
        return allocator.take(count)

    def flush(self) -> None:
        """Forget everything. Running requests keep what they hold."""
        for tier in self._tiers:
            for node in list(tier.order[tier.full]):
                tier.drop_from(node, 0)
        self._root.children.clear()

    def _label(self, parent: Node, namespace: Hashable, key: np.int64) -> Hashable:
        return (namespace, int(key)) if parent is self._root else int(key)

    def _walk(self, namespace: Hashable, keys: Keys) -> list[Node]:
        """The nodes that `keys` run through. Where they leave one, it is split."""
        path = []
        node = self._root
        while node.end < len(keys) and (child := node.children.get(self._label(node, namespace, keys[node.end]))):
            common = common_length(keys[node.end :], child.keys)
            node = child if common == len(child.keys) else self._split(child, common)
            path.append(node)
        return path

    def _touch(self, path: list[Node], point: int) -> None:
        """A text that is used in one tier is worth keeping in the other too."""
        for tier in self._tiers:
            tier.touch(path, point)

    def _split(self, node: Node, count: int) -> Node:
        """Make a parent of the node's first `count` keys."""
        assert node.parent is not None
        upper = Node(node.parent, node.label, node.keys[:count].copy(), node.start + count, {})
        node.parent.children[node.label] = upper
        node.parent = upper
        node.label = int(node.keys[count])
        node.keys = node.keys[count:].copy()
        upper.children[node.label] = node
        for component, node_units in node.units.items():
            tier = self._tier_of[component]
            above, below = (component.span(part.start, part.end) for part in (upper, node))
            upper.units[component] = {}
            tier.give(upper, component, {number: unit for number, unit in node_units.items() if number in above})
            tier.drop(node, component, [number for number in node_units if number not in below])
        for tier in self._tiers:  # so that every parent follows its children again
            tier.touch_upwards(upper)
        return upper

    def _merge(self, node: Node) -> None:
        """Fold a node into its only child, so that paths stay short.

        One with other components ages by itself, and so does one with which a tier ends.
        """
        if node.parent is None or len(node.children) != 1:
            return
        [child] = node.children.values()
        for tier in self._tiers:
            if tier.has(node) != tier.has(child) or any(node.units[other] for other in tier.others):
                return
        child.parent = node.parent
        child.label = node.label
        child.keys = np.concatenate([node.keys, child.keys])
        node.parent.children[node.label] = child
        for tier in self._tiers:
            if (shared_page := node.end // PAGE) in node.units[tier.full]:  # the child's copy of it is fuller
                tier.drop(node, tier.full, [shared_page])
            child.units[tier.full] |= node.units[tier.full]
            tier.order[tier.full].pop(node, None)

    def _evict_part(self, tier: Tier, node: Node, component: Component) -> None:
        """Evict a component other than the first, beginning with what the node's end does not need.

        After that a leaf goes whole, while other nodes stay without the component.
        """
        unheld = {
            c: [number for number, unit in node.units[c].items() if not c.allocator.is_held(unit)]
            for c in tier.components[tier.components.index(component) :]
        }
        end = tier.end_in(node)
        old = {c: [number for number in numbers if number not in c.needs(end)] for c, numbers in unheld.items()}
        if not old[component] and tier.is_leaf(node) and not tier.is_in_use(node):
            return self._evict_from(tier, node, 0)
        evicted = old if old[component] else unheld
        if evicted[component]:
            for other, numbers in evicted.items():
                tier.drop(node, other, numbers)
        if node.units[component] and not old[component]:
            tier.order[component].move_to_end(node)

    def _evict_from(self, tier: Tier, leaf: Node, position: int) -> None:
        """Evict what one of a tier's leaves has after a position, and forget the tokens that no tier has any more."""
        assert leaf.parent is not None
        tier.drop_from(leaf, position)
        start = leaf.start
        end = max(any_tier.end_in(leaf) for any_tier in self._tiers)
        if end > start:
            leaf.keys = leaf.keys[: end - start]
            leaf.end = end
        else:
            del leaf.parent.children[leaf.label]
            self._merge(leaf.parent)
