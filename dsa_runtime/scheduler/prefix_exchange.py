"""Prefixes that leave the host tier for another server, or enter it from one. No bytes are moved here."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from dsa_runtime.cache.components import Units
from dsa_runtime.cache.nodes import Keys
from dsa_runtime.cache.radix import keys_of
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.scheduler.cache_manager import KvCacheManager
from dsa_runtime.scheduler.host_hits import LEAST_GAIN_TOKENS


@dataclass(eq=False)
class HeldPrefix:
    """A prefix whose units in the host tier are held, until `PrefixExchange.release`."""

    group: int  # of data parallelism, in whose host tier it lies
    namespace: Hashable
    keys: Keys
    units: dict[str, Units]  # by component
    empty: dict[str, Units] = field(default_factory=dict)  # those of them that another server must fill
    flushes: int = 0  # of the prefix cache, before they were reserved


class NotReserved(Enum):
    CACHED = auto()  # the device has it, or so nearly that the rest is quicker to compute
    ARRIVING = auto()  # another transfer is bringing the first page that it lacks
    NO_ROOM = auto()


class PrefixExchange:
    """That of one data-parallel group. Its methods belong to the thread that runs the steps."""

    def __init__(self, group: int, cache: KvCacheManager) -> None:
        assert cache.host is not None
        self.group = group
        self.cache = cache
        self.host = cache.host
        self._arriving: dict[HeldPrefix, Hashable] = {}  # each with the text up to the end of its first empty page

    def cached_tokens(self, namespace: Hashable, prompt: Sequence[int]) -> int:
        """How much of a prompt a request could reuse from either tier."""
        keys = self._reusable_keys(prompt)
        return max(self.cache.tree.match(namespace, keys).length, self.host.match(namespace, keys).length)

    def export(self, namespace: Hashable, prompt: Sequence[int]) -> HeldPrefix | None:
        """Hold as much of a prompt as a request could reuse. None if that is too little, or if there is no room.

        Its units may be read only once `is_written`.
        """
        keys = self._reusable_keys(prompt)
        on_device = self.cache.tree.match(namespace, keys)
        self.host.store(namespace, keys[: on_device.length], on_device.units, with_end=True)
        hit = self.host.match(namespace, keys)
        if hit.length < LEAST_GAIN_TOKENS:
            return None
        prefix = HeldPrefix(self.group, namespace, keys[: hit.length], self.host.units_of(hit))
        self.host.hold(prefix.units)
        return prefix

    def is_written(self, prefix: HeldPrefix) -> bool:
        return self.host.are_written(prefix.units)

    def reserve(self, namespace: Hashable, prompt: Sequence[int], length: int) -> HeldPrefix | NotReserved:
        """Hold units for a prompt's first tokens. No request can find the empty ones before `publish`."""
        tree = self.cache.tree
        reusable_keys = self._reusable_keys(prompt)
        if length < tree.match(namespace, reusable_keys).length + LEAST_GAIN_TOKENS:
            return NotReserved.CACHED

        keys = reusable_keys[:length]
        on_device = tree.find(namespace, keys, tree.device)
        whole_pages = min(len(on_device[self.cache.full]), length // PAGE)
        self.host.store(namespace, keys[: whole_pages * PAGE], on_device, with_end=False)  # they need not travel

        pages_on_host = len(tree.find(namespace, keys, self.host.tier)[self.host.components["full"]])
        up_to_first_gap = namespace, keys[: (pages_on_host + 1) * PAGE].tobytes()
        if up_to_first_gap in self._arriving.values():
            return NotReserved.ARRIVING
        wanted = {name: component.needs(length) for name, component in self.host.components.items()}
        reserved = self.host.reserve(namespace, keys, wanted)
        if reserved is None:
            return NotReserved.NO_ROOM
        units, empty = reserved
        prefix = HeldPrefix(self.group, namespace, keys, units, empty, self.cache.flushes)
        self._arriving[prefix] = up_to_first_gap
        return prefix

    def publish(self, prefix: HeldPrefix) -> bool:
        """Let requests find a reserved prefix, all of whose units have been filled. False after a flush."""
        del self._arriving[prefix]
        if prefix.flushes != self.cache.flushes:
            return False
        self.host.publish(prefix.namespace, prefix.keys, prefix.units)
        return True

    def release(self, prefix: HeldPrefix) -> None:
        """Nothing may be writing to its units any more. Those that were never published become free."""
        self._arriving.pop(prefix, None)
        self.host.release(prefix.units)

    def _reusable_keys(self, prompt: Sequence[int]) -> Keys:
        return keys_of(prompt, self.cache.looks_ahead)[: len(prompt) - 1]
