"""The tree with both tiers against the naive model, while copies between them are in flight."""

from collections import deque
from functools import partial

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import invariant, precondition, rule, run_state_machine_as_test

from dsa_runtime.cache.radix import RadixTree, keys_of
from dsa_runtime.scheduler.host_tier import HostTier, host_components
from tests.cache.test_radix_machine import Machine, Request


class TwoTiers(Machine):
    """The device's rules go on as they were. A copy's target is garbage until the copy ends."""

    def __init__(self, window, state, units):
        super().__init__(window, state, units)
        names = ["full", "window"][: len(self.paged)] + ["state"][: len(self.states)]
        self.on_device = dict(zip(names, self.paged + self.states, strict=True))
        self.on_host = host_components(self.on_device, {"full": 16, "window": 10, "state": 4})
        self.tree = RadixTree(list(self.on_device.values()), list(self.on_host.values()))
        self.host = HostTier(self.tree, self.on_device, self.on_host)
        self.memory = {component: {} for component in self.tree.components}
        self.copies = deque()  # by step
        self.loading = []

    def held_by_all(self, component):
        held = super().held_by_all(component)
        held |= {unit for request in self.loading for unit in request.held.get(component, {}).values()}
        for copy in (copy for copies in self.copies for copy in copies):
            if component is self.on_device[copy.component]:
                held.update(copy.device_units)
            if component is self.on_host[copy.component]:
                held.update(copy.host_units)
        return held

    def sides(self, copy):
        """The memory and the units of its source, and of its target."""
        on_device = self.memory[self.on_device[copy.component]], copy.device_units
        on_host = self.memory[self.on_host[copy.component]], copy.host_units
        return (on_host, on_device) if copy.is_load else (on_device, on_host)

    def begin_copies(self):
        if copies := self.host.take_copies():
            self.copies.append(copies)
        for copy in copies:
            _, (targets, units) = self.sides(copy)
            targets.update(dict.fromkeys(units))

    def publish(self, request, text):
        super().publish(request, text)
        self.host.store(request.namespace, keys_of(text, False), request.held, with_end=True)
        self.begin_copies()

    @precondition(lambda self: self.copies)
    @rule()
    def end_copies(self):
        for copy in self.copies.popleft():
            (sources, source_units), (targets, target_units) = self.sides(copy)
            targets.update(zip(target_units, map(sources.get, source_units), strict=True))
        self.host.finish_oldest_copies()

    @precondition(lambda self: self.published)
    @rule(which=st.integers(0, 999), shorter=st.sampled_from([0, 0, 1, 70]), waits=st.booleans())
    def load(self, which, shorter, waits):
        namespace, text, *_ = self.published[which % len(self.published)]
        text = text[: len(text) - shorter]
        while waits and self.copies:
            self.end_copies()
        hit = self.host.match(namespace, keys_of(text, False))
        sources = self.host.units_of(hit)
        assert hit.length <= self.longest_possible(namespace, text)
        if not hit.length or not self.host.are_written(sources):
            return
        self.check_hit(hit, namespace, text, [self.on_host[name] for name in ("full", "window") if name in sources])
        if "state" in sources:
            assert self.memory[self.on_host["state"]][sources["state"][hit.length]] == (namespace, text[: hit.length])

        request = Request(namespace, text, hit.length, {})
        self.loading.append(request)
        for name, component in self.on_device.items():
            if (taken := self.take(component, len(sources[name]))) is None:
                self.loading.pop()
                return self.release(request)
            request.held[component] = dict(zip(sources[name], taken, strict=True))
        targets = {name: request.held[component] for name, component in self.on_device.items()}
        self.host.load(sources, targets, when_done=partial(self.finish_loading, request))
        self.begin_copies()

    def finish_loading(self, request):
        self.loading = [other for other in self.loading if other is not request]
        self.running.append(request)
        super().publish(request, request.text[: request.done])

    @invariant()
    def no_tier_has_a_gap_and_no_node_is_in_none(self):
        nodes = list(self.tree._root.children.values())
        for node in nodes:
            nodes += node.children.values()
            tiers = self.tree.device, self.tree.host
            assert node.end in [tier.end_in(node) for tier in tiers]
            assert all(tier.is_leaf(node) or tier.end_in(node) == node.end for tier in tiers)


@pytest.mark.parametrize(("window", "state"), [(False, False), (True, False), (False, True), (True, True)])
def test_both_tiers_agree_with_the_model(window, state):
    options = settings(max_examples=15, stateful_step_count=100, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(lambda: TwoTiers(window, state, units=12), settings=options)
