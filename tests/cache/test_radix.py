import numpy as np
import pytest
import torch

from dsa_runtime.cache.allocator import PageAllocator
from dsa_runtime.cache.components import Full, RecurrentState, SlidingWindow
from dsa_runtime.cache.radix import RadixTree, keys_of


def publish(tree, keys, checkpoints=(), keep=False):
    """As a request that computed all of `keys` itself."""
    units = {}
    for component in tree.components:
        numbers = checkpoints if isinstance(component, RecurrentState) else component.span(0, len(keys))
        units[component] = dict(zip(numbers, tree.take(component, len(numbers)), strict=True))
    tree.insert(None, np.array(keys), units)
    for component, held in () if keep else units.items():
        component.pool.release(held.values())


def matched(tree, keys):
    return tree.match(None, np.array(keys)).length


def test_with_mtp_a_hit_is_one_token_shorter():
    tree = RadixTree([Full(PageAllocator(4))])
    publish(tree, keys_of([5, 6, 7, 8, 1], looks_ahead=True))
    assert [matched(tree, keys_of(tokens, True)) for tokens in ([5, 6, 7, 8, 2], [5, 6, 7, 8, 1, 1], [5])] == [3, 4, 0]


def test_the_least_recently_used_leaf_goes_first_and_a_locked_one_stays():
    tree = RadixTree([full := Full(PageAllocator(9))])
    locked, first, second, third = ([0] * 64 + [branch] * 64 for branch in range(1, 5))
    publish(tree, locked, keep=True)
    for text in (first, second, third):
        publish(tree, text)
    matched(tree, first)
    tree.take(full, full.pool.free + 1)
    assert [matched(tree, text) for text in (locked, first, second, third)] == [128, 128, 64, 128]
    tree.take(full, 2)
    assert [matched(tree, text) for text in (locked, first, third)] == [128, 64, 64]


def test_old_window_rows_go_while_their_node_stays_and_take_its_state_along():
    full, window, state = Full(PageAllocator(20)), SlidingWindow(PageAllocator(9), 64), RecurrentState(PageAllocator(4))
    tree, text = RadixTree([full, window, state]), list(range(256))
    publish(tree, text[:128], [128])
    publish(tree, text, [256])
    tree.take(window, window.pool.free + 1)
    assert (full.pool.cached, window.pool.cached, state.pool.cached) == (4, 2, 1)
    assert (matched(tree, text), matched(tree, text[:255])) == (256, 0)


def test_a_window_page_serves_only_as_far_as_its_own_node_filled_it():
    full, window = Full(PageAllocator(9)), SlidingWindow(PageAllocator(9), 64)
    tree, text = RadixTree([full, window]), list(range(140))
    publish(tree, text[:100])
    tree.insert(None, np.array(text), {full: dict(enumerate(tree.take(full, 3))), window: {2: tree.take(window, 1)[0]}})
    assert (matched(tree, text[:120]), matched(tree, text)) == (100, 100)


def test_a_chain_of_10000_nodes():
    tree, keys = RadixTree([full := Full(PageAllocator(157))]), np.arange(10_000)
    publish(tree, keys)
    for length in range(9_999, 0, -1):  # each splits the first node
        matched(tree, keys[:length])
    assert len(tree._order[full]) == matched(tree, keys) == 10_000
    assert len(tree.take(full, 157)) == 157
    assert matched(tree, keys) == 0


class Hybrid:
    """A full sum, attention over a window of 127 and a recurrence, on pooled tensors behind one tree."""

    def __init__(self):
        self.full, self.window = Full(PageAllocator(60)), SlidingWindow(PageAllocator(12), 127)
        self.state = RecurrentState(PageAllocator(6))
        self.tree, self.embedding = RadixTree([self.full, self.window, self.state]), torch.randn(50, 8)
        self.rows = {c: torch.full((1 + c.pool.capacity, 64, 8), torch.nan) for c in (self.full, self.window)}
        self.checkpoints = torch.full((7, 8), torch.nan)

    def oracle(self, tokens):
        x, state = self.embedding[tokens], torch.zeros(8)
        for row in x:
            state = (0.9 * state + row).tanh()
        return self.output(x, x[-128:], state)

    def output(self, everything, window, state):
        return torch.cat([everything.mean(0), (window @ window[-1]).softmax(0) @ window, state])

    def run(self, tokens):
        """The last token's output, and how many tokens were cached."""
        hit = self.tree.match(None, keys_of(tokens[:-1], False))
        held, start = hit.units, hit.length
        state = self.checkpoints[held[self.state][start]].clone() if start else torch.zeros(8)
        for component, units in held.items():
            component.pool.hold(units.values())
        for component, rows in self.rows.items() if start % 64 else ():
            source, [copy] = held[component][start // 64], self.tree.take(component, 1)
            rows[copy], held[component][start // 64] = rows[source], copy
            component.pool.release([source])

        def read(component, first, end):
            return torch.stack([self.rows[component][held[component][i // 64], i % 64] for i in range(first, end)])

        for position in range(start, len(tokens)):
            row, end = self.embedding[tokens[position]], position + 1
            for component, rows in self.rows.items():
                if position % 64 == 0:
                    [held[component][position // 64]] = self.tree.take(component, 1)
                rows[held[component][position // 64], position % 64] = row
            state = (0.9 * state + row).tanh()
            if end == len(tokens):
                output = self.output(read(self.full, 0, end), read(self.window, max(end - 128, 0), end), state)
            if end % 200 == 0 or end == len(tokens):
                [held[self.state][end]] = self.tree.take(self.state, 1)
                self.checkpoints[held[self.state][end]] = state
                self.tree.insert(None, keys_of(tokens[:end], False), held)
                for component, units in held.items():
                    needed = () if end == len(tokens) else component.needs(end)
                    component.pool.release([units.pop(number) for number in list(units) if number not in needed])
        return output, start


@pytest.mark.parametrize("length", [1023, 1024, 1025])
def test_all_components_resume_at_one_point_under_eviction(length):
    model, text = Hybrid(), torch.randint(49, (length,)).tolist()
    cached = []
    for tokens in (text, [*text, 3, 4], [*text[:1010], 49, 1], [*text[:300], 49], [*text, 3, 4, 5]):
        output, hit = model.run(tokens)
        torch.testing.assert_close(output, model.oracle(tokens))
        cached.append(hit)
    assert cached[:4] == [0, length, 1000, 0]  # the early windows were evicted to make room
    assert model.tree.evictions[model.window] > 0
    assert all(component.pool.held == 0 for component in model.tree.components)
