"""A scheduler with a mock device, which keeps in each slot a digest of all the text before it.

A request's tokens then follow from its text alone, so any page that is wrongly shared, freed, copied or mapped shows.
"""

import random
import sys
from collections import Counter, defaultdict, deque
from copy import copy as shallow_copy
from itertools import accumulate, pairwise
from typing import NamedTuple

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.memory.paging import PAGE, MoveKind
from dsa_runtime.scheduler.cache_manager import KvCacheManager
from dsa_runtime.scheduler.messages import EngineCoreRequest
from dsa_runtime.scheduler.output import Sample, StepOutput
from dsa_runtime.scheduler.scheduler import Scheduler
from dsa_runtime.scheduler.sliding_window import SlidingWindowPages, pages_in_transit
from dsa_runtime.scheduler.snapshots import Snapshots
from dsa_runtime.scheduler.stats import SchedulerStats

PAGES, REQUESTS, CHUNK, DEPTH, VOCAB = 8, 4, 96, 3, 40
SLIDING_TOKENS, SLIDING_PAGES, SNAPSHOTS = 70, 28, 5
HOST_UNITS = {"full": 24, "window": 20, "state": 8}
EMPTY = 0  # the digest of no text


class Model(NamedTuple):
    """What the scheduler must know of a model and its drafter."""

    has_state: bool = False
    slides: bool = False
    drafts_trees: bool = False  # with an MTP layer, whose cached rows also depend on the next token


class Slot(NamedTuple):
    token: int
    state: int  # the digest up to and with this token
    next_token: int


REJECTED = Slot(-1, -1, -1)


def digest(before, token):
    return hash((before, token))


def logprob(before, token):
    return -float(digest(before, token) % 1000)


def expected_output(request):
    """The oracle: no pages, no batches and no drafts."""
    *_, state = accumulate(request.prompt, digest, initial=EMPTY)
    output = []
    while len(output) < request.params.max_tokens and not request.stop_tokens & set(output[-1:]):
        output.append(state % VOCAB)
        state = digest(state, output[-1])
    return output


def expected_prompt_logprobs(request):
    if not request.params.prompt_logprobs:
        return []
    states = accumulate(request.prompt, digest, initial=EMPTY)
    return list(map(logprob, states, request.prompt))[1:]


class Device:
    """Carries out steps as the real one does, and checks that each row finds its request's whole text."""

    def __init__(self, chance, model):
        self.chance = chance
        self.model = model
        self.tables = defaultdict(dict)
        self.pages = defaultdict(lambda: [None] * PAGE)
        self.sliding_pages = defaultdict(lambda: [None] * PAGE)
        self.snapshots = {}
        self.host = defaultdict(dict)  # by component, and then by unit
        self.copies = deque()  # for each step whose copies are under way, what they have yet to write
        # These are by entry.
        self.states = {}
        self.requests = {}
        self.ends = {}  # the cached tokens, and the last token
        self.running = {}

    def run(self, step):
        for request in step.new_requests:
            self.requests[request.entry] = request
            self.running[request.entry] = True
        self.move(step.moves)
        for row, number, page in step.mappings:
            self.tables[row][number] = page
        if step.copies:
            self.copies.append([write for copy in step.copies for write in self.begin_copy(copy)])
        decoded = [self.round(entry, step.max_seq_len) for entry in step.decode]

        first_tokens = []
        prompt_logprobs = []
        for chunk in step.prefill:
            slots = self.advance(chunk.entry, chunk.start, chunk.tokens, chunk.next_token)
            prompt_logprobs.append([logprob(slot.state, slot.next_token) for slot in slots[: chunk.scored_rows]])
            if chunk.is_last:
                first_tokens.append([self.emit(chunk.entry, chunk.end, slots[-1].next_token)])
        self.move(step.snapshots)
        top_logprobs = {
            chunk.entry: [{0: value} for value in values]
            for chunk, values in zip(step.prefill, prompt_logprobs, strict=True)
            if chunk.top_logprobs
        }
        return StepOutput(decoded, first_tokens, prompt_logprobs, prompt_top_logprobs=top_logprobs)

    def move(self, moves):
        for kind, source, target in moves:
            if kind in (MoveKind.COPY, MoveKind.COPY_SLIDING):
                pages = self.pages if kind == MoveKind.COPY else self.sliding_pages
                pages[target] = list(pages[source])
            elif kind == MoveKind.STORE:
                self.snapshots[target] = self.states[source]
            else:
                self.states[target] = self.snapshots[source] if kind == MoveKind.LOAD else EMPTY

    def begin_copy(self, copy):
        """The targets are garbage until the copy ends. It reads either now or then, as a real one may."""
        on_device = {"full": self.pages, "window": self.sliding_pages, "state": self.snapshots}[copy.component]
        sides = (on_device, copy.device_units), (self.host[copy.component], copy.host_units)
        (sources, source_units), (targets, target_units) = reversed(sides) if copy.is_load else sides
        for source, target in zip(source_units, target_units, strict=True):
            read_from = self.chance.choice([sources, {source: shallow_copy(sources[source])}])
            targets[target] = None if copy.component == "state" else [None] * PAGE
            yield read_from, source, targets, target

    def end_oldest_copies(self):
        for sources, source, targets, target in self.copies.popleft():
            targets[target] = shallow_copy(sources[source])

    def caches(self, entry):
        """Each with its table and how far back it must reach."""
        yield self.pages, self.tables[entry], sys.maxsize
        if self.model.slides:
            yield self.sliding_pages, self.tables[1 + REQUESTS + entry], SLIDING_TOKENS

    def read(self, entry, length, next_token):
        """The digest of a request's first tokens, once every cache is seen to hold an unbroken chain up to it."""
        last = set()
        for pages, table, reach in self.caches(entry):
            slots = [pages[table[at // PAGE]][at % PAGE] for at in range(max(length - reach, 0), length)]
            assert all(digest(before.state, slot.token) == slot.state for before, slot in pairwise(slots))
            if self.model.drafts_trees and slots:
                assert [slot.next_token for slot in slots] == [*(slot.token for slot in slots[1:]), next_token]
            last.add(slots[-1].state if slots else EMPTY)
        if self.model.has_state:
            last.add(self.states[entry])
        [state] = last
        return state

    def write(self, entry, position, slot):
        for pages, table, _ in self.caches(entry):
            pages[table[position // PAGE]][position % PAGE] = slot

    def advance(self, entry, start, tokens, next_token=None):
        """Run some tokens, and return their slots. Without a `next_token`, the last row samples one."""
        _, *states = accumulate(tokens, digest, initial=self.read(entry, start, tokens[0]))
        if next_token is None:
            next_token = states[-1] % VOCAB
        slots = list(map(Slot, tokens, states, [*tokens[1:], next_token]))
        for position, slot in enumerate(slots, start):
            self.write(entry, position, slot)
        self.states[entry] = states[-1]
        return slots

    def emit(self, entry, length, token):
        request = self.requests[entry]
        self.ends[entry] = length, token
        self.running[entry] = token not in request.stop_tokens and length + 1 < request.max_length
        return Sample(token, -1.0, {})

    def round(self, entry, max_seq_len):
        if not self.running[entry]:
            return []
        length, _ = self.ends[entry]
        end = length + DEPTH + 1
        if not self.model.drafts_trees:  # a chain's rows past the limit are padding, but siblings share a position
            end = min(end, self.requests[entry].max_length - 1)
        assert end <= max_seq_len
        for position in range(length, end):
            self.write(entry, position, REJECTED)

        samples = []
        while self.running[entry] and len(samples) <= DEPTH and (not samples or self.chance.random() < 0.6):
            length, token = self.ends[entry]
            [slot] = self.advance(entry, length, [token])
            samples.append(self.emit(entry, length + 1, slot.next_token))
        return samples


class Machine:
    """A scheduler that runs one step ahead of its device, as in the engine's core."""

    def __init__(
        self, model, seed=0, pages=PAGES, chunk=CHUNK, chunk_while_decoding=None, host_units=None, entries=REQUESTS
    ):
        """A model that slides takes only the default number of `entries`."""
        self.chance = random.Random(seed)
        self.device = Device(self.chance, model)
        snapshots = Snapshots(SNAPSHOTS) if model.has_state else None
        sliding_pages = SLIDING_PAGES + (pages_in_transit(SLIDING_TOKENS) if host_units else 0)
        sliding_window = SlidingWindowPages(sliding_pages, SLIDING_TOKENS, 1 + REQUESTS) if model.slides else None
        self.cache = KvCacheManager(pages, True, model.drafts_trees, snapshots, sliding_window, host_units)
        method, branching = ("tree", 2) if model.drafts_trees else ("mtp", 1)
        speculative = SpeculativeConfig(method, DEPTH, branching, rows=DEPTH + 1)
        stats = SchedulerStats(DEPTH)
        self.scheduler = Scheduler(self.cache, speculative, stats, entries, chunk, pages * PAGE, chunk_while_decoding)
        self.chunk = chunk
        self.entries = entries
        self.in_flight = None
        self.copy_speed = 0.3  # the chance that the oldest copies end before a step
        # These are by a request's id.
        self.requests = {}
        self.outputs = defaultdict(list)
        self.rounds = Counter()  # in which the device gave it tokens before the host saw its end
        self.final_updates = {}

    def tokens(self, count):
        return self.chance.choices(range(VOCAB), k=count)

    def add(self, prompt, max_tokens=1, stop_tokens=(), namespace=None, scored=False):
        params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=scored)
        request = EngineCoreRequest(
            prompt, params, frozenset(stop_tokens), None, namespace, prompt_top_logprobs=int(scored)
        )
        self.requests[request.id] = request
        self.scheduler.add_request(request)
        return request.id

    def step(self):
        """Launch a step, and read the one before."""
        while self.device.copies and self.chance.random() < self.copy_speed:
            self.device.end_oldest_copies()
            self.cache.host.finish_oldest_copies()
        step = self.scheduler.schedule()
        previous = self.in_flight
        assert len(set(step.entries)) == len(step.entries) <= self.entries
        assert sum(len(chunk.tokens) for chunk in step.prefill) <= self.chunk
        self.in_flight = (step, self.device.run(step)) if step.entries or step.copies else None
        is_moving = self.in_flight or previous or self.device.copies
        assert is_moving or not (self.scheduler.waiting or self.scheduler.running), "it is stuck"
        if previous:
            decoded = (self.scheduler.running[entry] for entry in previous[0].decode)
            self.rounds.update(request.id for request in decoded if not request.is_finished)
            self.scheduler.update_from_output(*previous)
        for update in self.scheduler.take_updates():
            assert update.request_id not in self.final_updates
            self.outputs[update.request_id] += [sample.token for sample in update.samples]
            if update.finish_reason:
                self.final_updates[update.request_id] = update

    def finish(self):
        """Step until nothing is left to do."""
        self.step()
        while self.in_flight or self.scheduler.waiting or self.scheduler.running or self.cache.is_copying:
            self.step()
