"""Which data-parallel group gets a request. Each has a mock device."""

import pytest

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.scheduler.data_parallel import Schedulers
from dsa_runtime.scheduler.messages import EngineCoreRequest
from tests.scheduler.machine import Machine, Model


def groups_of(machines, prompts, namespace=None):
    """The group that each prompt goes to, if none of them starts meanwhile."""
    schedulers, groups = Schedulers([machine.scheduler for machine in machines]), []
    for prompt in prompts:
        request = EngineCoreRequest(prompt, SamplingParams(max_tokens=1), namespace=namespace)
        schedulers.add_request(request)
        groups += [n for n, group in enumerate(schedulers) if any(each.id == request.id for each in group.waiting)]
    return groups


def with_a_prefix_in_group_1():
    machines = [Machine(Model(), seed, pages=16) for seed in range(3)]
    prefix = machines[1].tokens(200)
    machines[1].add(prefix)
    machines[1].finish()
    return machines, prefix


def test_new_texts_go_to_the_least_busy_group():
    machines, prefix = with_a_prefix_in_group_1()
    assert groups_of(machines, [[*prefix[:10], last] for last in range(6)]) == [0, 1, 2, 0, 1, 2]


def test_a_request_follows_its_prefix_until_that_group_is_much_busier():
    machines, prefix = with_a_prefix_in_group_1()
    assert groups_of(machines, [[*prefix, last] for last in range(8)]) == [1, 1, 1, 1, 1, 0, 2, 1]


def test_a_prefix_of_another_namespace_draws_no_one():
    machines, prefix = with_a_prefix_in_group_1()
    assert groups_of(machines, [[*prefix, 0]], namespace="other") == [0]


def test_a_group_whose_pages_are_all_held_is_passed_over():
    machines = [Machine(Model(), seed) for seed in range(2)]
    machines[0].add(machines[0].tokens(400), max_tokens=50)
    for _ in range(2):
        machines[1].add(machines[1].tokens(5), max_tokens=50)
    for machine in machines:
        machine.step()
    assert groups_of(machines, [[1] * 200, [1] * 5]) == [1, 0]


def warm(machines, prefix):
    for machine in machines:
        machine.add([*prefix, 0])
        machine.finish()


@pytest.mark.parametrize("pages", [16, 200])
def test_a_small_share_of_a_prompt_does_not_outrank_the_load(pages):
    machines = [Machine(Model(), seed, pages) for seed in range(2)]
    system = machines[1].tokens(70)
    warm(machines[1:], system)
    assert groups_of(machines, [system + machines[1].tokens(800) for _ in range(4)]) == [1, 0, 1, 0]


@pytest.mark.parametrize(("new_tokens", "groups"), [(20, [1, 1, 1, 1]), (800, [1, 0, 1, 0])])
def test_a_prefix_that_all_groups_have_is_left_out_of_the_share(new_tokens, groups):
    machines = [Machine(Model(), seed, pages=200) for seed in range(2)]
    system = machines[0].tokens(2000)
    history = machines[0].tokens(130)
    warm(machines, system)
    warm(machines[1:], system + history)
    assert groups_of(machines, [system + history + machines[0].tokens(new_tokens) for _ in range(4)]) == groups


def two_groups_and_prompts_of_which_each_fills_one():
    machines = [Machine(Model(), seed, pages=16) for seed in range(2)]
    prefix = machines[0].tokens(400)
    warm(machines[:1], prefix)
    return machines, [prefix + machines[0].tokens(470) for _ in range(2)]


def test_the_pages_of_waiting_requests_count_until_they_leave():
    machines, prompts = two_groups_and_prompts_of_which_each_fills_one()
    assert groups_of(machines, prompts) == [0, 1]
    for machine in machines:
        machine.scheduler.abort_request(next(iter(machine.scheduler.waiting)).id)
    assert groups_of(machines, prompts) == [0, 1]


def test_the_pages_of_assigned_requests_count():
    machines, prompts = two_groups_and_prompts_of_which_each_fills_one()
    schedulers = Schedulers([machine.scheduler for machine in machines])
    requests = [EngineCoreRequest(prompt, SamplingParams(max_tokens=1)) for prompt in prompts]
    assert [schedulers.assign([request]) for request in requests] == [0, 1]


def test_a_cached_prefix_that_no_one_holds_is_not_counted_twice():
    machines, prompts = two_groups_and_prompts_of_which_each_fills_one()
    machines[0].add(machines[0].tokens(300), max_tokens=50)  # of 16 pages it leaves 11, the prefix's among them
    machines[0].step()
    assert groups_of(machines, prompts[:1]) == [1]
