"""The scheduler under random arrivals, aborts and flushes."""

import subprocess
import sys

import pytest

from dsa_runtime.memory.paging import PAGE
from dsa_runtime.scheduler.request import RequestStatus
from tests.scheduler.machine import SLIDING_TOKENS, VOCAB, Machine, Model, expected_output, expected_prompt_logprobs

MODELS = {
    "pages": Model(),
    "state": Model(has_state=True),
    "sliding window": Model(slides=True),
    "trees": Model(drafts_trees=True),
}


class Clients:
    """The callers of one machine. Their prompts share a few stems, or continue earlier answers."""

    def __init__(self, machine):
        self.machine = machine
        self.chance = machine.chance
        self.stems = [machine.tokens(length) for length in (20, 64, 130, 200)]
        self.tokens_at_abort = {}

    def add(self):
        machine = self.machine
        chance = self.chance
        if machine.final_updates and chance.random() < 0.3:  # a further turn
            earlier = chance.choice(list(machine.final_updates))
            stem = [*machine.requests[earlier].prompt, *machine.outputs[earlier]][:300]
        else:
            stem = chance.choice(self.stems)[: -chance.randrange(1, 9)]
        machine.add(
            stem + machine.tokens(chance.randrange(3)),
            max_tokens=chance.choice([1, 2, 9, 120, 200]),
            # The device knows only 16 stop tokens, so it runs on past the others.
            stop_tokens=chance.choice([[], [], [7], [*range(128, 144), VOCAB - 1]]),
            namespace=chance.choice([None, None, None, "other"]),
            scored=chance.random() < 0.2,
        )

    def abort(self):
        machine = self.machine
        if unfinished := [number for number in machine.requests if number not in machine.final_updates]:
            number = self.chance.choice(unfinished)
            self.tokens_at_abort[number] = len(machine.outputs[number])
            machine.scheduler.abort_request(number)


def check_books(machine):
    running = machine.scheduler.running.values()
    assert machine.cache.allocator.held == len({page for request in running for page in request.held.pages})
    for request in machine.scheduler.waiting:
        assert request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
    for request in running:
        assert request.status in (RequestStatus.RUNNING, RequestStatus.FINISHING)
        if machine.device.model.slides and not request.is_finished:
            check_sliding_window(request)


def check_sliding_window(request):
    """It holds the first page that its next token needs, and none before that."""
    held = request.held
    computed = held.published if held.published < held.prefill_end else len(request.tokens) - 1
    assert min(held.sliding_pages) == max(computed - SLIDING_TOKENS, 0) // PAGE


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("model", MODELS)
def test_every_request_gets_its_own_text_and_nothing_leaks(model, seed):
    machine = Machine(MODELS[model], seed)
    clients = Clients(machine)
    actions = {machine.step: 60, clients.add: 5, clients.abort: 1, machine.cache.flush: 0.2}
    for action in machine.chance.choices(list(actions), actions.values(), k=2000):
        action()
        check_books(machine)
    machine.finish()

    assert machine.final_updates.keys() == machine.requests.keys()
    for number, request in machine.requests.items():
        update = machine.final_updates[number]
        assert machine.outputs[number] == expected_output(request)[: clients.tokens_at_abort.get(number)]
        assert (update.finish_reason == "abort") == (number in clients.tokens_at_abort)
        assert update.rounds == machine.rounds[number]
        if number not in clients.tokens_at_abort:
            assert update.prompt_logprobs == expected_prompt_logprobs(request)

    hits = [update.cached_tokens for update in machine.final_updates.values() if update.cached_tokens]
    assert machine.cache.hits == len(hits) > 10
    assert machine.scheduler.stats.preemptions > 0
    assert not machine.scheduler._unreported
    machine.cache.flush()
    assert all(part.allocator.free == part.allocator.capacity for part in machine.cache.components.values())


def test_the_scheduler_imports_no_torch():
    script = "import sys, dsa_runtime.scheduler.scheduler; assert not {'torch', 'triton'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
