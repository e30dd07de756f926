"""The scheduler under random arrivals, aborts and flushes."""

import subprocess
import sys

import pytest

from dsa_runtime.memory.paging import PAGE
from dsa_runtime.scheduler.request import RequestStatus
from tests.scheduler.machine import (
    HOST_UNITS,
    SLIDING_TOKENS,
    VOCAB,
    Machine,
    Model,
    expected_output,
    expected_prompt_logprobs,
)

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
            self.abort_request(self.chance.choice(unfinished))

    def abort_a_load(self):
        """Loads are so short that `abort` seldom meets one."""
        for request in self.machine.scheduler.running.values():
            if request.status is RequestStatus.LOADING:
                return self.abort_request(request.id)

    def abort_request(self, number):
        self.tokens_at_abort[number] = len(self.machine.outputs[number])
        self.machine.scheduler.abort_request(number)


def check_holdings(machine):
    running = machine.scheduler.running.values()
    held = {page for request in running for page in request.held.pages}
    if machine.cache.host is None:
        assert machine.cache.allocator.held == len(held)
    else:
        check_holders_with_copies(machine)
    for request in machine.scheduler.waiting:
        assert request.status in (RequestStatus.WAITING, RequestStatus.PREEMPTED)
    for request in running:
        assert request.status in (RequestStatus.LOADING, RequestStatus.RUNNING, RequestStatus.FINISHING)
        if machine.device.model.slides and request.status is RequestStatus.RUNNING:
            check_sliding_window(request)


def check_holders_with_copies(machine):
    """In both tiers, what is held is exactly what the running requests and the unfinished copies use."""
    host = machine.cache.host
    batches = [host._next, *host._in_flight]
    copies = [copy for batch in batches for copy in (*batch.loads.values(), *batch.stores.values())]
    loaded = {page for batch in batches if "full" in batch.loads for page in batch.loads["full"].device_units}
    by_requests = {"full": set(), "window": set(), "state": set()}
    for request in machine.scheduler.running.values():
        by_requests["full"].update(request.held.pages)
        by_requests["window"].update(request.held.sliding_pages.values())
        by_requests["state"].update(request.held.snapshots.values())
    assert loaded <= by_requests["full"]  # a request keeps its entry and pages until its load has ended
    for name, component in machine.cache.components.items():
        own = [copy for copy in copies if copy.component == name]
        assert component.allocator.held == len(by_requests[name].union(*(copy.device_units for copy in own)))
        assert host.components[name].allocator.held == len(set().union(*(copy.host_units for copy in own)))


def check_sliding_window(request):
    """It holds the first page that its next token needs, and none before that."""
    held = request.held
    computed = held.published if held.published < held.prefill_end else len(request.tokens) - 1
    assert min(held.sliding_pages) == max(computed - SLIDING_TOKENS, 0) // PAGE


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("host_units", [None, HOST_UNITS], ids=["device", "both tiers"])
@pytest.mark.parametrize("model", MODELS)
def test_every_request_gets_its_own_text_and_nothing_leaks(model, host_units, seed):
    machine = Machine(MODELS[model], seed, host_units=host_units)
    clients = Clients(machine)
    actions = {machine.step: 60, clients.add: 5, clients.abort: 1, machine.cache.flush: 0.2}
    if host_units:
        actions[clients.abort_a_load] = 4
    for action in machine.chance.choices(list(actions), actions.values(), k=3000 if host_units else 2000):
        action()
        check_holdings(machine)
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
    if host_units:
        assert machine.cache.host.counts["loads"] > 10
        assert machine.cache.tree.evictions[machine.cache.host.components["full"]] > 0
    machine.cache.flush()
    assert all(part.allocator.free == part.allocator.capacity for part in machine.cache.tree.components)


def test_the_scheduler_imports_no_torch():
    script = "import sys, dsa_runtime.scheduler.scheduler; assert not {'torch', 'triton'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
