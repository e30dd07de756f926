import numpy as np
import pytest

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
        component.allocator.release(held.values())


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
    tree.take(full, full.allocator.free + 1)
    assert [matched(tree, text) for text in (locked, first, second, third)] == [128, 128, 64, 128]
    tree.take(full, 2)
    assert [matched(tree, text) for text in (locked, first, third)] == [128, 64, 64]


def test_old_window_rows_go_while_their_node_stays_and_take_its_state_along():
    full, window, state = Full(PageAllocator(20)), SlidingWindow(PageAllocator(9), 64), RecurrentState(PageAllocator(4))
    tree, text = RadixTree([full, window, state]), list(range(256))
    publish(tree, text[:128], [128])
    publish(tree, text, [256])
    tree.take(window, window.allocator.free + 2)
    assert (full.allocator.cached, window.allocator.cached, state.allocator.cached) == (4, 2, 1)
    assert (matched(tree, text), matched(tree, text[:255])) == (256, 0)


def test_a_leaf_loses_only_the_pages_that_are_needed():
    tree, text = RadixTree([full := Full(PageAllocator(16))]), list(range(1000))
    publish(tree, text)
    tree.take(full, 2)
    assert (matched(tree, text), tree.evictions[full]) == (14 * 64, 2)


def test_a_leaf_keeps_its_trailing_window_and_goes_whole_without_it():
    full, window = Full(PageAllocator(16)), SlidingWindow(PageAllocator(16), 127)
    tree, text = RadixTree([full, window]), list(range(1024))
    publish(tree, text)
    tree.take(window, 14)
    assert matched(tree, text) == 1024
    tree.take(window, 1)
    assert full.allocator.cached == 0


def test_a_hit_makes_its_checkpoint_the_most_recently_used():
    tree = RadixTree([Full(PageAllocator(9)), state := RecurrentState(PageAllocator(2))])
    first, second = [1] * 10, [2] * 10
    publish(tree, first, [10]), publish(tree, second, [10])
    matched(tree, first)
    tree.take(state, 1)
    assert (matched(tree, first), matched(tree, second)) == (10, 0)


@pytest.mark.parametrize("hybrid", [False, True])
def test_turns_of_a_conversation_leave_no_page_behind(hybrid):
    full, state = Full(PageAllocator(60)), RecurrentState(PageAllocator(40))
    tree = RadixTree([full, state][: 1 + hybrid])
    for length in range(16, 641, 16):
        publish(tree, list(range(length)), [length])
    assert (full.allocator.cached, len(tree.device.order[full])) == (10, 40 if hybrid else 1)


def test_a_path_closes_again_behind_evicted_branches():
    tree, text = RadixTree([full := Full(PageAllocator(200))]), list(range(640))
    publish(tree, text)
    for length in range(5, 640, 20):
        publish(tree, [*text[:length], -1])
    matched(tree, text)
    tree.take(full, 190)
    assert (matched(tree, text), len(tree.device.order[full])) == (640, 1)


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
    assert len(tree.device.order[full]) == matched(tree, keys) == 10_000
    assert len(tree.take(full, 157)) == 157
    assert matched(tree, keys) == 0
