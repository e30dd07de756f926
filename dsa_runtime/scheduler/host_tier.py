"""Keeps track of the host tier: what the host's memory has of the prefix cache, and the copies to and from it.

What a request publishes is *stored*, which copies it to the host at once. So evicting it from the device later needs no
copy and no wait. A hit on the host is *loaded* into the request's own pages.

Copies run beside the steps. Each holds its units on both sides until every rank has finished it.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, is_dataclass, replace

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Component, Units
from dsa_runtime.cache.nodes import Keys, Tier
from dsa_runtime.cache.radix import Hit, RadixTree
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.scheduler.output import HostCopy

UnitsByName = Mapping[str, Units]  # by the name of their component, which is the same in both tiers


def host_components(on_device: Mapping[str, Component], sizes: Mapping[str, int]) -> dict[str, Component]:
    """The same kinds of component as the device has, with allocators of these sizes."""
    components: dict[str, Component] = {}
    for name, component in on_device.items():
        assert is_dataclass(component) and not isinstance(component, type)
        components[name] = replace(component, allocator=PageAllocator(sizes[name]))
    return components


@dataclass
class _Batch:
    """The copies of one step."""

    loads: dict[str, HostCopy] = field(default_factory=dict)
    stores: dict[str, HostCopy] = field(default_factory=dict)
    when_done: list[Callable[[], None]] = field(default_factory=list)


class HostTier:
    """Plans the copies, and knows which of them are still under way."""

    def __init__(self, tree: RadixTree, on_device: Mapping[str, Component], on_host: Mapping[str, Component]) -> None:
        assert tree.host is not None
        self.tree = tree
        self.tier: Tier = tree.host
        self.on_device = on_device
        self.components = on_host
        self.counts = Counter(loads=0, loaded_pages=0, stored_pages=0)
        self._next = _Batch()  # which the next step will carry
        self._in_flight: deque[_Batch] = deque()
        self._unwritten: dict[str, set[int]] = {name: set() for name in on_host}  # in the tree, but still on their way

    @property
    def is_copying(self) -> bool:
        return bool(self._in_flight or self._next.loads or self._next.stores)

    def units_being_stored(self, name: str) -> int:
        return len(self._unwritten[name])

    def match(self, namespace: Hashable, keys: Keys) -> Hit:
        return self.tree.match(namespace, keys, self.tier)

    def units_of(self, hit: Hit) -> dict[str, Units]:
        return {name: hit.units[component] for name, component in self.components.items()}

    def are_written(self, units: UnitsByName) -> bool:
        """Whether no copy into these host units is under way. Until then nothing may read them."""
        return all(self._unwritten[name].isdisjoint(by_number.values()) for name, by_number in units.items())

    def hold(self, units: UnitsByName) -> None:
        for name, by_number in units.items():
            self.components[name].allocator.hold(by_number.values())

    def release(self, units: UnitsByName) -> None:
        for name, by_number in units.items():
            self.components[name].allocator.release(by_number.values())

    def reserve(
        self, namespace: Hashable, keys: Keys, wanted: Mapping[str, Units] | Mapping[str, range]
    ) -> tuple[dict[str, Units], dict[str, Units]] | None:
        """Hold a host unit for each wanted number of a text. Returns all of them, and those that are still empty.

        None, with nothing held, if too much of the host tier is held already.
        """
        found = self.tree.find(namespace, keys, self.tier)
        units = {}
        for name, numbers in wanted.items():
            present = found[self.components[name]]
            units[name] = {number: present[number] for number in numbers if number in present}
        self.hold(units)

        empty = {}
        for name, numbers in wanted.items():
            missing = [number for number in numbers if number not in units[name]]
            taken = self.tree.take(self.components[name], len(missing))
            if taken is None:
                self.release(units)
                return None
            empty[name] = dict(zip(missing, taken, strict=True))
            units[name] |= empty[name]
        return units, empty

    def publish(self, namespace: Hashable, keys: Keys, units: UnitsByName) -> None:
        by_component = {component: units[name] for name, component in self.components.items()}
        self.tree.insert(namespace, keys, by_component, self.tier)

    def store(self, namespace: Hashable, keys: Keys, units: Mapping[Component, Units], with_end: bool) -> None:
        """Copy those of a text's units from the device that the host lacks. Without room there, nothing is copied.

        `with_end` adds the sliding window and the snapshot at the text's end to its full pages. The tree learns of the
        copies now, so that no other request stores the same.
        """
        device_units = {}
        for name, component in self.on_device.items():
            numbers = range(0)
            if name == "full" or with_end:
                # A repeat goes on from a little before the end, where the sliding window begins earlier.
                numbers = range(component.needs(max(len(keys) - PAGE, 0)).start, component.needs(len(keys)).stop)
            device_units[name] = {number: units[component][number] for number in numbers if number in units[component]}
        reserved = self.reserve(namespace, keys, device_units)
        if reserved is None:
            return
        host_units, empty = reserved
        if any(empty.values()):
            self.publish(namespace, keys, host_units)
        for name, targets in empty.items():
            self._add_copy(self._next.stores, name, False, device_units[name], targets)
            self._unwritten[name].update(targets.values())
        self.counts["stored_pages"] += len(empty["full"])
        self.release(host_units)

    def load(self, host_units: UnitsByName, device_units: UnitsByName, when_done: Callable[[], None]) -> None:
        """Fill the device's units from the host's of the same numbers, which must be written."""
        for name, targets in device_units.items():
            sources = {number: host_units[name][number] for number in targets}
            self._add_copy(self._next.loads, name, True, targets, sources)
        self.counts["loads"] += 1
        self.counts["loaded_pages"] += len(device_units["full"])
        self._next.when_done.append(when_done)

    def take_copies(self) -> list[HostCopy]:
        """The copies that the next step must start. Loads come first, since requests wait for them."""
        copies = [*self._next.loads.values(), *self._next.stores.values()]
        if copies:
            self._in_flight.append(self._next)
            self._next = _Batch()
        return copies

    def finish_oldest_copies(self) -> None:
        """All ranks have finished the copies of the oldest step that had any under way."""
        batch = self._in_flight.popleft()
        for copy in (*batch.loads.values(), *batch.stores.values()):
            self.on_device[copy.component].allocator.release(copy.device_units)
            self.components[copy.component].allocator.release(copy.host_units)
        for name, copy in batch.stores.items():
            self._unwritten[name].difference_update(copy.host_units)
        for function in batch.when_done:
            function()

    def _add_copy(
        self, copies: dict[str, HostCopy], name: str, is_load: bool, device_units: Units, host_units: Units
    ) -> None:
        """Add the numbers that `host_units` has to a step's one copy of this component and direction."""
        if not host_units:
            return
        on_device = [device_units[number] for number in host_units]
        self.on_device[name].allocator.hold(on_device)
        self.components[name].allocator.hold(host_units.values())
        copy = copies.setdefault(name, HostCopy(name, is_load, [], []))
        copy.device_units.extend(on_device)
        copy.host_units.extend(host_units.values())
