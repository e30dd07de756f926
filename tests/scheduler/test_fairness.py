"""Who gets a step's prompt tokens. The mock device checks on the way that every row finds its own text."""

from itertools import count

import pytest

from dsa_runtime.memory.paging import PAGE
from tests.scheduler.machine import Machine, Model, expected_output


def roomy_machine(**options):
    return Machine(Model(), pages=200, chunk=256, **options)


def steps_to_first_tokens(machine, numbers, between_steps=lambda: None):
    steps = {}
    for step in count(1):
        between_steps()
        machine.step()
        steps |= {number: step for number in numbers if machine.outputs[number] and number not in steps}
        if len(steps) == len(numbers):
            return [steps[number] for number in numbers]


@pytest.mark.parametrize("head_start", [0, 2])
def test_a_short_prompt_does_not_wait_out_a_long_one(head_start):
    machine = roomy_machine()
    long = machine.add(machine.tokens(3000))
    for _ in range(head_start):
        machine.step()
    short = machine.add(machine.tokens(8))
    short_steps, long_steps = steps_to_first_tokens(machine, [short, long])
    assert short_steps == 2  # one runs it, and the next reads it
    assert head_start + long_steps == 13  # 3,008 tokens fill twelve steps
    assert all(machine.outputs[number] == expected_output(machine.requests[number]) for number in (short, long))


def test_a_short_turn_on_a_long_cached_prefix_counts_as_short():
    machine = roomy_machine()
    prefix = machine.tokens(3000)
    machine.add(prefix)
    machine.finish()
    machine.add(machine.tokens(2000))
    assert steps_to_first_tokens(machine, [machine.add(prefix + machine.tokens(20))]) == [2]


def test_a_stream_of_short_prompts_leaves_a_long_one_half_of_each_step():
    machine = roomy_machine()
    long = machine.add(machine.tokens(3000))
    [steps] = steps_to_first_tokens(machine, [long], lambda: machine.add(machine.tokens(200)))
    assert steps <= 3000 // 128 + 2


def test_prompts_of_like_length_keep_their_order():
    machine = roomy_machine()
    numbers = [machine.add(machine.tokens(length)) for length in (1024, 768, 768)]
    assert steps_to_first_tokens(machine, numbers) == [5, 8, 11]


def test_short_prompts_may_have_all_of_a_step_that_a_long_one_leaves():
    machine = roomy_machine()
    numbers = [machine.add(machine.tokens(length)) for length in (120, 60, 60, 60)]
    assert steps_to_first_tokens(machine, numbers) == [2, 2, 2, 3]
    assert machine.scheduler.stats.prefill_tokens == 300


def test_prompt_tokens_are_bounded_more_tightly_while_others_decode():
    machine = roomy_machine(chunk_while_decoding=32)
    machine.add(machine.tokens(200), max_tokens=10)
    machine.add(machine.tokens(2000))
    sizes = {True: set(), False: set()}
    machine.step()
    while machine.in_flight:
        step, _ = machine.in_flight
        sizes[bool(step.decode)].add(sum(len(chunk.tokens) for chunk in step.prefill))
        machine.step()
    assert (max(sizes[True]), max(sizes[False])) == (32, 256)


def begin_a_long_prompt(machine, tokens=3000):
    machine.add(machine.tokens(tokens))
    machine.step()


def test_a_turn_is_not_charged_for_a_prefix_that_a_running_request_holds():
    machine = roomy_machine()
    prefix = machine.tokens(6000)
    steps_to_first_tokens(machine, [machine.add([*prefix, 1], max_tokens=200)])
    begin_a_long_prompt(machine)
    assert machine.cache.available_pages < len(prefix) // PAGE
    assert steps_to_first_tokens(machine, [machine.add(prefix + machine.tokens(8))]) == [2]


def test_turns_on_one_cached_prefix_are_charged_for_it_once():
    machine = roomy_machine()
    prefix = machine.tokens(6000)
    machine.add(prefix)
    machine.finish()
    begin_a_long_prompt(machine)
    assert steps_to_first_tokens(machine, [machine.add(prefix + machine.tokens(8)) for _ in range(3)]) == [2, 2, 2]


@pytest.mark.parametrize("first_copy", ["arrives with it", "has begun", "waits behind another"])
def test_copies_of_a_prompt_are_charged_for_it_once(first_copy):
    machine = roomy_machine(entries=32)
    if first_copy == "waits behind another":
        begin_a_long_prompt(machine)
    prompt = machine.tokens(3000)
    for _ in range(25):
        machine.add(prompt)
    if first_copy == "has begun":
        machine.step()
    assert steps_to_first_tokens(machine, [machine.add(machine.tokens(8))]) == [2]


def test_a_short_prompt_does_not_wait_for_a_queued_one_that_begins_alike():
    machine = roomy_machine()
    begin_a_long_prompt(machine)
    prompt = machine.tokens(3000)
    machine.add(prompt)
    assert steps_to_first_tokens(machine, [machine.add(prompt[:100])]) == [2]


def test_a_copy_overtakes_once_its_prefix_has_arrived():
    machine = roomy_machine()
    prompt = machine.tokens(1000)
    numbers = [machine.add(prompt), machine.add(prompt)]
    machine.add(machine.tokens(3000))
    assert steps_to_first_tokens(machine, numbers) == [5, 7]


def test_no_one_overtakes_a_request_that_needs_more_pages_than_was_forecast():
    machine = Machine(Model(), pages=100, chunk=256, entries=32)
    prefix = machine.tokens(3000)
    steps_to_first_tokens(machine, [machine.add([*prefix, 1], max_tokens=400)])
    begin_a_long_prompt(machine, 1000)
    large = machine.add(prefix + machine.tokens(1000))
    machine.step()
    machine.cache.flush()  # now it needs pages for the prefix too
    for _ in range(8):
        machine.step()
    short = machine.add(machine.tokens(8))
    while any(request.id == large for request in machine.scheduler.waiting):
        assert not machine.outputs[short]
        machine.step()


def test_waiting_requests_are_not_looked_up_in_every_step(monkeypatch):
    machine = roomy_machine(entries=32)
    begin_a_long_prompt(machine)
    prompt = machine.tokens(3000)
    for _ in range(25):
        machine.add(prompt)
    machine.step()
    monkeypatch.setattr(machine.cache.tree, "match", lambda *_: pytest.fail("a request was looked up again"))
    for _ in range(8):
        machine.step()
