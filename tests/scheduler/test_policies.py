"""The scheduler's choices that no text reveals: who runs first, and what is computed only once."""

import pytest

from dsa_runtime.memory.paging import PAGE
from tests.scheduler.machine import VOCAB, Machine, Model, expected_prompt_logprobs

every_cache = pytest.mark.parametrize(
    "model", [Model(), Model(has_state=True), Model(slides=True)], ids=["pages", "state", "sliding window"]
)


def ids(requests):
    return [request.id for request in requests]


def hits(machine, *prompts, **options):
    """The cached tokens of requests that arrive together."""
    numbers = [machine.add(prompt, **options) for prompt in prompts]
    machine.finish()
    return [machine.final_updates[number].cached_tokens for number in numbers]


def test_the_newest_request_is_preempted_and_then_is_first_in_line():
    machine = Machine(Model())
    numbers = [machine.add(machine.tokens(10), max_tokens=200) for _ in range(5)]  # there are entries for four
    while not machine.scheduler.stats.preemptions:
        machine.step()
    assert ids(machine.scheduler.running.values()) == numbers[:3]
    assert ids(machine.scheduler.waiting) == numbers[3:]


def test_a_prompt_that_is_preempted_midway_is_scored_once():
    machine = Machine(Model())
    machine.add(machine.tokens(55), max_tokens=40)  # it soon needs a second page
    scored = machine.add(machine.tokens(440), scored=True)  # and this has all the others
    machine.step()
    machine.cache.flush()  # so that it must begin again
    machine.finish()
    assert machine.scheduler.stats.preemptions == 1
    expected = expected_prompt_logprobs(machine.requests[scored])
    assert machine.final_updates[scored].prompt_logprobs == expected
    assert machine.final_updates[scored].prompt_top_logprobs == [{0: value} for value in expected]


def test_a_small_request_does_not_overtake_one_that_waits_for_pages():
    machine = Machine(Model())
    numbers = [machine.add(machine.tokens(length), max_tokens=50) for length in (300, 300, 5)]
    while not machine.outputs[numbers[0]]:
        machine.step()
    assert ids(machine.scheduler.waiting) == numbers[1:]


def test_a_request_is_admitted_only_with_room_for_its_first_round():
    """The first takes one page. The second's prompt would fit into the other seven, but its first round would not."""
    machine = Machine(Model())
    machine.add(machine.tokens(5), max_tokens=20)
    second = machine.add(machine.tokens(7 * PAGE - 3), max_tokens=20)
    machine.step()
    assert ids(machine.scheduler.waiting) == [second]


def test_no_round_is_launched_for_a_request_whose_last_token_is_in_flight():
    machine = Machine(Model())
    machine.add(machine.tokens(5), max_tokens=2)
    machine.finish()
    assert machine.scheduler.stats.decode_steps == 1


@every_cache
def test_a_repeat_computes_only_its_last_token(model):
    machine = Machine(model)
    prompt = machine.tokens(150)
    assert hits(machine, prompt) == [0]
    assert hits(machine, prompt) == [149]


@every_cache
def test_a_further_turn_resumes_after_the_answer(model):
    machine = Machine(model)
    prompt = machine.tokens(50)
    first = machine.add(prompt, max_tokens=30)
    machine.finish()
    assert hits(machine, prompt + machine.outputs[first] + [1, 2]) == [79]  # the answer's last token was never run


@every_cache
def test_a_burst_computes_its_prefix_once(model):
    machine = Machine(model)
    prefix = machine.tokens(170)
    assert hits(machine, *([*prefix, last, 0, 0] for last in range(3))) == [0, 170, 170]


def test_a_prefill_that_is_under_way_takes_a_snapshot_for_a_later_arrival():
    machine = Machine(Model(has_state=True))
    prompt = machine.tokens(350)
    machine.add(prompt)
    machine.add([*prompt[:130], VOCAB, 0])  # the cut for this one leaves room in a step to look at the queue
    machine.step()
    assert hits(machine, [*prompt[:280], VOCAB, 0]) == [280]


def test_a_snapshot_is_taken_where_a_prompt_parts_from_a_cached_one():
    machine = Machine(Model(has_state=True))
    prefix = machine.tokens(80)
    assert [hits(machine, [*prefix, last, 0, 0]) for last in range(3)] == [[0], [0], [80]]


def test_no_snapshot_is_kept_of_a_state_that_ran_past_an_abort():
    machine = Machine(Model(has_state=True))
    prompt = machine.tokens(50)
    first = machine.add(prompt, max_tokens=100)
    while len(machine.outputs[first]) < 10:
        machine.step()
    machine.scheduler.abort_request(first)
    machine.finish()
    assert hits(machine, prompt + machine.outputs[first] + [1, 2]) == [49]


def test_namespaces_share_nothing():
    machine = Machine(Model())
    prompt = machine.tokens(30)
    assert [hits(machine, prompt, namespace=name) for name in ("a", None, "b", "a")] == [[0], [0], [0], [29]]


def test_a_flush_also_forgets_the_prefix_of_a_request_that_runs_across_it():
    machine = Machine(Model())
    prompt = machine.tokens(30)
    first = machine.add(prompt, max_tokens=20)
    while not machine.outputs[first]:
        machine.step()
    machine.cache.flush()
    machine.finish()
    assert hits(machine, prompt) == [0]
