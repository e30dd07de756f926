"""The tree against a naive model, which knows nothing of nodes: only which texts were published, and in which pages."""

from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Full, RecurrentState, SlidingWindow
from dsa_runtime.cache.radix import RadixTree, keys_of

WINDOW = 70
namespaces = st.sampled_from([None, "a", "a\0"])
# Runs of two tokens, so that texts share prefixes and part on every side of a page boundary.
runs = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 20, 63, 64, 65])), min_size=1, max_size=4)
texts = runs.map(lambda runs: tuple(token for token, count in runs for _ in range(count)))


@dataclass
class Request:
    namespace: object
    text: tuple
    done: int
    held: dict


def common(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


class Machine(RuleBasedStateMachine):
    def __init__(self, window, state, units):
        super().__init__()
        self.paged = [Full(PageAllocator(units))] + [SlidingWindow(PageAllocator(units // 2), WINDOW)] * window
        self.states = [RecurrentState(PageAllocator(units // 3))] * state
        self.tree, self.running = RadixTree(self.paged + self.states), []
        # What each unit's memory holds: the namespace, and the text up to the last token that went into it.
        self.memory = {component: {} for component in self.tree.components}
        self.published = []  # (namespace, text, component, number), for each unit that was offered
        self.complete = True  # nothing has been evicted since the last flush

    def held_by_all(self, component):
        return {unit for request in self.running for unit in request.held.get(component, {}).values()}

    def publish(self, request, text):
        self.tree.insert(request.namespace, keys_of(text, False), request.held)
        self.published += [(request.namespace, text, c, n) for c, held in request.held.items() for n in held]
        assert self.tree.match(request.namespace, keys_of(text, False)).length == len(text)

    def take(self, component, count):
        pool, before = component.allocator, self.tree.evictions.total()
        held = self.held_by_all(component)
        had_room, units = pool.free >= count, self.tree.take(component, count)
        assert (units is None) == (count > pool.capacity - len(held))
        assert held.isdisjoint(units or ())
        evicted = self.tree.evictions.total() > before
        assert not evicted or (units and not had_room)
        self.complete &= not evicted
        for unit in units or ():
            self.memory[component][unit] = None
        return units

    def longest_possible(self, namespace, text):
        """If nothing that was ever published had been lost."""
        rows, points = {component: set() for component in self.paged}, {0}
        for owner, other, component, number in self.published:
            shared = common(text, other) * (owner == namespace)
            if component in rows:
                rows[component].update(range(64 * number, min(64 * number + 64, shared)))
            elif number <= shared:
                points.add(number)
        for point in range(len(text), -1, -1):
            starts = zip(self.paged, (0, max(point - WINDOW, 0)), strict=False)
            if (not self.states or point in points) and all(rows[c] >= set(range(at, point)) for c, at in starts):
                return point

    def check_hit(self, hit, namespace, text, paged):
        for component, first in zip(paged, (0, max(hit.length - WINDOW, 0)), strict=False):
            assert set(hit.units[component]) == {row // 64 for row in range(first, hit.length)}
            for number, unit in hit.units[component].items():
                owner, written = self.memory[component][unit]
                assert owner == namespace and common(written, text) >= min(64 * number + 64, hit.length)

    @rule(namespace=namespaces, text=texts)
    def match(self, namespace, text):
        hit, best = self.tree.match(namespace, keys_of(text, False)), self.longest_possible(namespace, text)
        assert hit.length == best if self.complete else hit.length <= best
        self.check_hit(hit, namespace, text, self.paged)
        for component in self.states:
            found = [self.memory[component][unit] for unit in hit.units[component].values()]
            assert found == [(namespace, text[: hit.length])] * (hit.length > 0)
        self.last_hit = hit

    @rule(namespace=namespaces, text=texts)
    def lock(self, namespace, text):
        self.match(namespace, text)
        hit = self.last_hit
        request = Request(namespace, text, hit.length, hit.units)
        self.running.append(request)
        for component, units in hit.units.items():
            component.allocator.hold(units.values())
        for component in self.paged if hit.length % 64 else ():
            if (copy := self.take(component, 1)) is None:
                return self.release(request)
            source = request.held[component][hit.length // 64]
            self.memory[component][copy[0]] = namespace, text[: hit.length]
            component.allocator.release([source])
            request.held[component][hit.length // 64] = copy[0]

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 9), count=st.sampled_from([1, 30, 64, 300]), publish=st.booleans())
    def compute(self, which, count, publish):
        request = self.running[which % len(self.running)]
        start, end = request.done, min(request.done + count, len(request.text))
        if start == end:
            return self.release(request)
        for component, held in request.held.items():
            numbers = [end] if component in self.states else range(start // 64, -(-end // 64))
            missing = [number for number in numbers if number not in held]
            if (units := self.take(component, len(missing))) is None:
                return self.release(request)
            held.update(zip(missing, units, strict=True))
            for number in numbers:
                self.memory[component][held[number]] = request.namespace, request.text[:end]
        request.done = end
        if publish:
            self.publish(request, request.text[:end])
        for component, held in request.held.items():
            component.allocator.release([held.pop(n) for n in list(held) if n not in component.needs(end)])

    @precondition(lambda self: self.published)
    @rule(which=st.integers(0, 999), more=st.sampled_from([10, 130, 200]))
    def continue_a_text(self, which, more):
        """Its window moves on before it publishes, so the page in which the old text ends stays partly filled."""
        namespace, text, *_ = self.published[which % len(self.published)]
        count, text = len(self.running), text + (1,) * more
        self.lock(namespace, text)
        for size, publish in ((more - 1, False), (1, True)):
            if len(self.running) > count:
                self.compute(count, size, publish)
        self.match(namespace, text[: len(text) - more + 5])

    @precondition(lambda self: self.running)
    @rule(which=st.integers(0, 9))
    def abort(self, which):
        self.release(self.running[which % len(self.running)])

    def release(self, request):
        self.running = [other for other in self.running if other is not request]
        for component, held in request.held.items():
            component.allocator.release(held.values())

    @rule(which=st.integers(0, 5), count=st.integers(1, 12))
    def evict(self, which, count):
        component = self.tree.components[which % len(self.tree.components)]
        component.allocator.release(self.take(component, count) or ())

    @precondition(lambda self: len(self.published) > 12)
    @rule()
    def flush(self):
        self.tree.flush()
        self.published, self.complete = [], True
        assert all(component.allocator.cached == 0 for component in self.tree.components)

    @invariant()
    def every_unit_is_free_or_cached_or_held(self):
        nodes = list(self.tree._root.children.values())
        for node in nodes:
            nodes += node.children.values()
        for component in self.tree.components:
            pool = component.allocator
            held = self.held_by_all(component)
            cached = {unit for node in nodes for unit in node.units[component].values()} - held
            assert sorted([*pool._free, *cached, *held]) == list(range(1, pool.capacity + 1))
            assert (pool.cached, pool.held) == (len(cached), len(held))


@pytest.mark.parametrize("units", [9, 90], ids=["tight", "roomy"])
@pytest.mark.parametrize("state", [False, True])
@pytest.mark.parametrize("window", [False, True])
def test_the_tree_agrees_with_the_model(window, state, units):
    options = settings(max_examples=15, stateful_step_count=80, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(lambda: Machine(window, state, units), settings=options)
