"""Which data-parallel group gets a request. Each has a mock device."""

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
    machines = [Machine(Model(), seed) for seed in range(3)]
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
