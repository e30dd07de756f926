"""The scheduler against a mock device, which keeps in each slot a digest of all the text before it.

A request's tokens then follow from its text alone, so any page that is wrongly shared, freed, copied or mapped shows.
"""

import random
import subprocess
import sys
from collections import defaultdict
from itertools import pairwise

import pytest

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.memory.paging import PAGE, MoveKind
from dsa_runtime.scheduler.cache_manager import KvCacheManager
from dsa_runtime.scheduler.messages import EngineCoreRequest
from dsa_runtime.scheduler.output import Sample, StepOutput
from dsa_runtime.scheduler.request import RequestStatus
from dsa_runtime.scheduler.scheduler import Scheduler
from dsa_runtime.scheduler.sliding_window import SlidingWindowPages
from dsa_runtime.scheduler.snapshots import Snapshots
from dsa_runtime.scheduler.stats import SchedulerStats

PAGES, REQUESTS, CHUNK, DEPTH, VOCAB = 8, 4, 96, 3, 40
SLIDING_TOKENS, SLIDING_PAGES, SNAPSHOTS = 70, 28, 5
EMPTY = 0  # the digest of no text


def digest(before, token):
    return hash((before, token))


def expected_output(request):
    """The oracle: no pages, no batches and no drafts."""
    state, output = EMPTY, []
    for token in request.prompt:
        state = digest(state, token)
    while len(output) < request.params.max_tokens and not request.stop_tokens & set(output[-1:]):
        output.append(state % VOCAB)
        state = digest(state, output[-1])
    return output


class Device:
    """Carries out steps as the real one does, and checks that each row finds its request's whole text."""

    def __init__(self, chance, has_state, slides):
        self.chance, self.has_state, self.slides = chance, has_state, slides
        self.tables = defaultdict(dict)
        self.pages, self.sliding_pages = (defaultdict(lambda: [None] * PAGE) for _ in range(2))
        self.states, self.snapshots = {}, {}
        self.requests, self.texts, self.running = {}, {}, {}

    def run(self, step):
        for request in step.new_requests:
            self.requests[request.entry], self.running[request.entry] = request, True
        self.move(step.moves)
        for row, number, page in step.mappings:
            self.tables[row][number] = page
        decoded = [self.round(entry, step.max_seq_len) for entry in step.decode]
        first_tokens = [samples for chunk in step.prefill if (samples := self.prefill(chunk))]
        self.move(step.snapshots)
        return StepOutput(decoded, first_tokens, [[] for _ in step.prefill])

    def move(self, moves):
        for kind, source, target in moves:
            if kind in (MoveKind.COPY, MoveKind.COPY_SLIDING):
                pages = self.pages if kind == MoveKind.COPY else self.sliding_pages
                pages[target] = list(pages[source])
            elif kind == MoveKind.STORE:
                self.snapshots[target] = self.states[source]
            else:
                self.states[target] = self.snapshots[source] if kind == MoveKind.LOAD else EMPTY

    def caches(self, entry):
        """Each with its table and how far back it must reach."""
        yield self.pages, self.tables[entry], PAGES * PAGE
        if self.slides:
            yield self.sliding_pages, self.tables[1 + REQUESTS + entry], SLIDING_TOKENS

    def read(self, entry, length):
        """The digest of a request's first tokens, once every cache is seen to hold an unbroken chain up to it."""
        last = set()
        for pages, table, reach in self.caches(entry):
            slots = [pages[table[at // PAGE]][at % PAGE] for at in range(max(length - reach, 0), length)]
            assert all(digest(before[1], token) == state for before, (token, state) in pairwise(slots))
            last.add(slots[-1][1] if slots else EMPTY)
        if self.has_state:
            last.add(self.states[entry])
        [state] = last
        return state

    def write(self, entry, position, value):
        for pages, table, _ in self.caches(entry):
            pages[table[position // PAGE]][position % PAGE] = value

    def advance(self, entry, start, tokens):
        state = self.read(entry, start)
        for position, token in enumerate(tokens, start):
            state = self.states[entry] = digest(state, token)
            self.write(entry, position, (token, state))
        return state

    def sample(self, entry, length, state):
        request, token = self.requests[entry], state % VOCAB
        self.texts[entry] = length, token
        self.running[entry] = token not in request.stop_tokens and length + 1 < request.max_length
        return Sample(token, -1.0, {})

    def prefill(self, chunk):
        state = self.advance(chunk.entry, chunk.start, chunk.tokens)
        return [self.sample(chunk.entry, chunk.end, state)] if chunk.is_last else None

    def round(self, entry, max_seq_len):
        if not self.running[entry]:
            return []
        length, _ = self.texts[entry]
        rows = range(length, min(length + DEPTH + 1, self.requests[entry].max_length - 1))
        assert rows[-1] < max_seq_len
        for position in rows:  # rejected drafts leave nonsense behind
            self.write(entry, position, (-1, -1))
        samples = []
        while self.running[entry] and len(samples) <= DEPTH and (not samples or self.chance.random() < 0.6):
            length, token = self.texts[entry]
            samples.append(self.sample(entry, length + 1, self.advance(entry, length, [token])))
        return samples


class Machine:
    """A scheduler that runs one step ahead of its device, as in the engine's core."""

    def __init__(self, seed, has_state, slides):
        self.chance = random.Random(seed)
        self.device = Device(self.chance, has_state, slides)
        snapshots = Snapshots(SNAPSHOTS) if has_state else None
        sliding_window = SlidingWindowPages(SLIDING_PAGES, SLIDING_TOKENS, 1 + REQUESTS) if slides else None
        self.cache = KvCacheManager(PAGES, True, False, snapshots, sliding_window)
        speculative = SpeculativeConfig("mtp", DEPTH, rows=DEPTH + 1)
        self.scheduler = Scheduler(self.cache, speculative, SchedulerStats(DEPTH), REQUESTS, CHUNK, PAGES * PAGE)
        self.stems = [self.tokens(length) for length in (20, 64, 130, 200)]
        self.in_flight, self.requests, self.outputs, self.reasons, self.aborted = None, {}, defaultdict(list), {}, set()

    def tokens(self, count):
        return self.chance.choices(range(VOCAB), k=count)

    def add(self):
        chance = self.chance
        if self.reasons and chance.random() < 0.3:  # a further turn
            earlier = chance.choice(list(self.reasons))
            stem = (self.requests[earlier].prompt + self.outputs[earlier])[:300]
        else:
            stem = chance.choice(self.stems)[: -chance.randrange(1, 9)]
        params = SamplingParams(max_tokens=chance.choice([1, 2, 9, 120, 200]))
        # The device knows only 16 stop tokens, so it runs on past the others.
        stop_tokens = frozenset(chance.choice([[], [], [7], [*range(128, 144), VOCAB - 1]]))
        namespace = chance.choice([None, None, None, "other"])
        request = EngineCoreRequest(stem + self.tokens(chance.randrange(3)), params, stop_tokens, None, namespace)
        self.requests[request.id] = request
        self.scheduler.add_request(request)

    def abort(self):
        if unfinished := [number for number in self.requests if number not in self.reasons]:
            self.aborted.add(number := self.chance.choice(unfinished))
            self.scheduler.abort_request(number)

    def step(self):
        step, previous = self.scheduler.schedule(), self.in_flight
        assert len(set(step.entries)) == len(step.entries) <= REQUESTS
        assert sum(len(chunk.tokens) for chunk in step.prefill) <= CHUNK
        assert step.entries or previous or not (self.scheduler.waiting or self.scheduler.running), "it is stuck"
        self.in_flight = (step, self.device.run(step)) if step.entries else None
        if previous:
            self.scheduler.update_from_output(*previous)
        for update in self.scheduler.take_updates():
            assert update.request_id not in self.reasons
            self.outputs[update.request_id] += [token for delta in update.deltas for token in delta.token_ids]
            if reason := update.deltas[-1].finish_reason:
                self.reasons[update.request_id] = reason

    def check_books(self):
        running = self.scheduler.running.values()
        assert self.cache.allocator.held == len({page for request in running for page in request.held.pages})
        assert {request.status for request in running} <= {RequestStatus.RUNNING, RequestStatus.FINISHING}
        assert {request.status for request in self.scheduler.waiting} <= {
            RequestStatus.WAITING,
            RequestStatus.PREEMPTED,
        }


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("has_state", "slides"), [(False, False), (True, False), (False, True)], ids=["pages", "state", "sliding window"]
)
def test_every_request_gets_its_own_text_and_nothing_leaks(seed, has_state, slides):
    machine = Machine(seed, has_state, slides)
    actions = {machine.step: 60, machine.add: 5, machine.abort: 1, machine.cache.flush: 0.2}
    for action in machine.chance.choices(list(actions), actions.values(), k=2000):
        action()
        machine.check_books()
    while machine.in_flight or machine.scheduler.waiting or machine.scheduler.running:
        machine.step()
    machine.step()

    assert machine.reasons.keys() == machine.requests.keys()
    for number, request in machine.requests.items():
        found, expected = machine.outputs[number], expected_output(request)
        if machine.reasons[number] == "abort":
            assert number in machine.aborted and found == expected[: len(found)]
        else:
            assert found == expected
    assert machine.scheduler.stats.preemptions > 0 and machine.cache.hits > 10
    machine.cache.flush()
    assert all(part.allocator.free == part.allocator.capacity for part in machine.cache.components.values())


def test_the_scheduler_imports_no_torch():
    script = "import sys, dsa_runtime.scheduler.scheduler; assert not {'torch', 'triton'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
