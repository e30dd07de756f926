"""A hit in the host tier: when it beats the device's, and how it gets into a request's own pages."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

from dsa_runtime.cache.components import Component, Units
from dsa_runtime.cache.nodes import Keys
from dsa_runtime.cache.radix import Hit
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.scheduler.host_tier import HostTier
from dsa_runtime.scheduler.request import Holdings

# A token is copied far faster than it is computed, but a load also makes its request wait for a step or two.
LEAST_GAIN_TOKENS = PAGE


@dataclass(frozen=True)
class HostHit(Hit):
    """A hit that must be loaded. Its `units` are only the whole pages of it that the device still has."""

    host: HostTier
    host_units: dict[str, Units]

    def has_room(self) -> bool:
        """Whether the device has a place for the snapshot. Steps and copies in flight may hold them all for a while."""
        if "state" not in self.host_units:
            return True
        allocator = self.host.on_device["state"].allocator
        return allocator.held < allocator.capacity

    def load(self, held: Holdings, when_done: Callable[[], None]) -> None:
        """Begin the copies for a request that has its full pages. It is given its other units here."""
        shared_pages = len(self.units[self.host.on_device["full"]])
        targets = {"full": {number: held.pages[number] for number in range(shared_pages, cdiv(self.length, PAGE))}}
        if "window" in self.host_units:
            targets["window"] = held.sliding_pages = self._take_units("window")
        if "state" in self.host_units:
            targets["state"] = held.snapshots = self._take_units("state")
        held.is_loading = True
        held.published = 0  # so that requests with the same prefix wait for this load
        self.host.load(self.host_units, targets, when_done)

    def _take_units(self, name: str) -> Units:
        numbers = self.host_units[name]
        taken = self.host.tree.take(self.host.on_device[name], len(numbers))
        assert taken is not None
        return dict(zip(numbers, taken, strict=True))


def find_host_hit(host: HostTier, namespace: Hashable, keys: Keys, device_hit: Hit) -> HostHit | None:
    """The host tier's hit for a text, if loading it is quicker than computing what it adds to the device's."""
    hit = host.match(namespace, keys)
    if hit.length < device_hit.length + LEAST_GAIN_TOKENS:
        return None
    full = host.on_device["full"]
    device_units: dict[Component, Units] = {component: {} for component in host.on_device.values()}
    pages = host.tree.find(namespace, keys[: hit.length], host.tree.device)[full]
    device_units[full] = {number: pages[number] for number in range(min(len(pages), hit.length // PAGE))}
    return HostHit(hit.length, device_units, hit.reach, host, host.units_of(hit))
