"""Continuous batching, on the host alone.

It schedules step n + 1 while step n runs, so it reserves for the most that the step in flight may have added.
"""

from enum import Enum, auto
from itertools import islice

from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.errors import DsaError
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.scheduler.cache_manager import KvCacheManager
from dsa_runtime.scheduler.fairness import overtaking
from dsa_runtime.scheduler.forecast import Forecaster
from dsa_runtime.scheduler.messages import EngineCoreRequest, RequestUpdate
from dsa_runtime.scheduler.output import Sample, SchedulerOutput, StepOutput
from dsa_runtime.scheduler.queue import RequestQueue
from dsa_runtime.scheduler.request import Request, RequestStatus
from dsa_runtime.scheduler.stats import SchedulerStats


class AdmitResult(Enum):
    """What came of trying to admit a waiting request."""

    ADMITTED = auto()
    AWAITS_PREFIX = auto()  # it is being computed or copied; those behind may go ahead
    LACKS_PAGES = auto()  # those behind must wait too


class Scheduler:
    """First come, first served, except that short prompts may overtake long ones.

    When pages run out, the newest request gives up its own and is computed again later.
    """

    def __init__(
        self,
        cache: KvCacheManager,
        speculative: SpeculativeConfig,
        stats: SchedulerStats,
        max_requests: int,
        chunk_tokens: int,
        max_context: int,
        chunk_tokens_while_decoding: int | None = None,
    ) -> None:
        self.cache = cache
        self.speculative = speculative
        self.stats = stats
        self.chunk_tokens = chunk_tokens
        self.chunk_tokens_while_decoding = min(chunk_tokens_while_decoding or chunk_tokens, chunk_tokens)
        self.max_context = max_context
        self.waiting = RequestQueue()
        self.running: dict[int, Request] = {}  # by entry, oldest first; those that are finishing too
        self._free_entries = list(range(max_requests, 0, -1))
        self._forecaster = Forecaster(cache, self.pages_to_admit)
        self._lacking_pages: Request | None = None  # whose turn it was in vain, until it leaves the queue
        self._unreported: dict[int, Request] = {}  # by id, until its end is in an update
        self._changed: dict[int, Request] = {}  # by id, those that may have an update

    @property
    def have_all_ended(self) -> bool:
        """Whether every request that holds an entry has ended."""
        return all(request.is_finished for request in self.running.values())

    def add_request(self, given: EngineCoreRequest, shared_pages: int = 0) -> None:
        """Queue a request. Its `shared_pages` are left out of the queue's count of pages."""
        request = Request(given)
        self._unreported[request.id] = request
        self.waiting.append(request, self.pages_to_admit(request) - shared_pages)

    def abort_request(self, request_id: int) -> None:
        """End a request with the tokens that it has. One that has ended is left alone."""
        request = self._unreported.get(request_id)
        if request is None or request.is_finished:
            return
        if request.is_in_queue:
            self._leave_queue(request)
        request.abort()
        self._changed[request.id] = request

    def fail_request(self, entry: int, cause: str) -> None:
        """End a running request in an error, before it gets the tokens of the step that is being read."""
        request = self.running[entry]
        request.abort(DsaError(cause))
        self._changed[request.id] = request

    def abandon(self, error: Exception | None) -> list[RequestUpdate]:
        """Abort every request and free nothing, for a scheduler that will not be used again."""
        for request in self._unreported.values():
            request.abort(error)
        self._changed = dict(self._unreported)
        return self.take_updates()

    def schedule(self, decode: bool = True) -> SchedulerOutput:
        """The next step. It has no entries if there is no work, or if a step or a copy in flight must end first.

        Without `decode`, it has no round.
        """
        self._release_finished()
        step = SchedulerOutput()
        if not self.cache.must_wait_for_copies and (not decode or self._schedule_round(step)):
            self._schedule_prefill(step)
        step.copies = self.cache.take_copies()

        requests = [self.running[entry] for entry in step.entries]
        for request in requests:
            request.held.steps_in_flight += 1
        if requests or step.copies:  # otherwise the step is not launched, and the moves wait for one that is
            step.moves = self.cache.take_moves()
        if requests:
            step.max_top_logprobs = max(request.params.top_logprobs for request in requests)
        self.stats.prefill_tokens += sum(len(chunk.tokens) for chunk in step.prefill)
        if step.decode:
            self.stats.decode_steps += 1
        return step

    def update_from_output(self, step: SchedulerOutput, output: StepOutput) -> None:
        """Give a step's tokens to its requests, and free what those that have ended hold."""
        for chunk, logprobs in zip(step.prefill, output.prompt_logprobs, strict=True):
            request = self.running[chunk.entry]
            if logprobs and not request.is_finished:
                known = len(request.prompt_logprobs) - chunk.start  # a preempted request computes some again
                request.prompt_logprobs += logprobs[known:]
                if request.prompt_top_count:
                    request.prompt_top_logprobs += output.prompt_top_logprobs[chunk.entry][known:]

        for entry, samples in zip(step.decode, output.decoded, strict=True):
            request = self.running[entry]
            if not request.is_finished:
                request.rounds += 1
                new_tokens = self._append(request, samples)
                self.stats.rounds_by_tokens[new_tokens] += 1

        last_chunks = [chunk for chunk in step.prefill if chunk.is_last]
        for chunk, samples in zip(last_chunks, output.first_tokens, strict=True):
            new_tokens = self._append(self.running[chunk.entry], samples)
            self.stats.first_tokens += new_tokens

        for entry in step.entries:
            self.running[entry].held.steps_in_flight -= 1
        for chunk in step.prefill:
            self.cache.publish(self.running[chunk.entry], chunk.end)
        for entry in step.decode:
            request = self.running[entry]
            self.cache.slide(request, len(request.tokens) - 1)
        self._release_finished()

    def take_updates(self) -> list[RequestUpdate]:
        """What has become of the requests since the last call."""
        updates = []
        for request in self._changed.values():
            if (update := request.take_update()) is not None:
                updates.append(update)
            if request.is_finished:
                self._unreported.pop(request.id, None)
        self._changed = {}
        return updates

    def pages_to_admit(self, request: Request) -> int:
        """All pages that a request starts with. They hold its first round, lest it be preempted after its prefill."""
        return cdiv(self._round_end(request, steps_before=1), PAGE)

    def _schedule_round(self, step: SchedulerOutput) -> bool:
        """Add the decoding requests to a step. False if pages are lacking, and what is in flight must end first."""
        while True:
            requests = [request for request in self.running.values() if _wants_a_round(request)]
            ends = [self._round_end(request, request.held.steps_in_flight) for request in requests]
            new_pages = [_missing_pages(request, end) for request, end in zip(requests, ends, strict=True)]
            if sum(new_pages) <= self.cache.available_pages:
                break
            if any(request.held.steps_in_flight for request in self.running.values()):
                return False  # it may free pages, and a victim's tokens must all be known
            if self.cache.is_copying:
                return False  # copies hold pages too
            self._preempt(next(reversed(self.running.values())))

        for request, end, count in zip(requests, ends, new_pages, strict=True):
            if count:
                step.mappings += self.cache.grow(request, count)
            step.mappings += self.cache.cover(request, end)
            step.decode.append(request.held.entry)
        step.max_seq_len = max(ends, default=0)
        return True

    def _schedule_prefill(self, step: SchedulerOutput) -> None:
        tokens_left = self.chunk_tokens_while_decoding if step.decode else self.chunk_tokens
        begun = [request for request in self.running.values() if _wants_a_chunk(request)]
        # Only those that a free entry awaits are looked at, so whoever is passed over keeps one.
        waiting = self.waiting.first(len(self._free_entries))

        shares = self._overtaking(begun, waiting, tokens_left)
        served = set()
        for request, share in shares.items():
            if request.status is RequestStatus.RUNNING or self._try_to_admit(request, step) is AdmitResult.ADMITTED:
                tokens_left -= self._schedule_chunk(request, share, step)
                served.add(request)
            else:
                self._forecaster.forget(request)  # it was wrong

        for request in [*begun, *waiting]:
            if not tokens_left:
                break
            if request in served:
                continue
            if request.status is RequestStatus.LOADING:
                continue
            if request.status is not RequestStatus.RUNNING:
                result = self._try_to_admit(request, step)
                if result is AdmitResult.LACKS_PAGES:
                    self._lacking_pages = request
                    break
                if result is AdmitResult.AWAITS_PREFIX:
                    continue
            tokens_left -= self._schedule_chunk(request, tokens_left, step)

    def _overtaking(self, begun: list[Request], waiting: list[Request], budget: int) -> dict[Request, int]:
        """The requests that this step serves out of turn, with the tokens of each."""
        if len(begun) + len(waiting) < 2:
            return {}
        tokens_to_go = {request: request.held.prefill_end - request.held.prefilled for request in begun}
        if self._lacking_pages in waiting:  # that is known, while a forecast may be out of date
            waiting = waiting[: waiting.index(self._lacking_pages)]
        if waiting:
            tokens_to_go |= self._forecaster.ready_requests(waiting, self.running.values())
        line = list(tokens_to_go)
        return {line[place]: tokens for place, tokens in overtaking(list(tokens_to_go.values()), budget).items()}

    def _schedule_chunk(self, request: Request, tokens_left: int, step: SchedulerOutput) -> int:
        """Add a request's next chunk to a step, and return the number of its tokens."""
        held = request.held
        start = held.prefilled
        next_cut = min((cut for cut in held.cuts if cut > start), default=held.prefill_end)
        end = min(next_cut, start + tokens_left)
        step.prefill.append(request.chunk(start, end))
        held.prefilled = end
        step.mappings += self.cache.cover(request, end)
        if end < held.prefill_end:  # at the end, the cut a token earlier serves as well
            step.snapshots += self.cache.snapshot(request, end)
        return end - start

    def _try_to_admit(self, request: Request, step: SchedulerOutput) -> AdmitResult:
        hit = self.cache.lookup.match(request, prefilling=filter(self.cache.will_publish, self.running.values()))
        if hit is None:
            return AdmitResult.AWAITS_PREFIX
        mappings = self.cache.allocate(request, hit, self.pages_to_admit(request), self._free_entries[-1])
        if mappings is None:
            return AdmitResult.LACKS_PAGES
        self.running[self._free_entries.pop()] = request
        self._leave_queue(request)
        request.change_status(RequestStatus.LOADING if request.held.is_loading else RequestStatus.RUNNING)
        self.cache.lookup.plan_cuts(request, hit, islice(self.waiting, len(self._free_entries)))
        step.mappings += mappings
        step.new_requests.append(request.for_device())
        return AdmitResult.AWAITS_PREFIX if request.held.is_loading else AdmitResult.ADMITTED

    def _leave_queue(self, request: Request) -> None:
        self.waiting.remove(request)
        self._forecaster.forget(request)
        if request is self._lacking_pages:
            self._lacking_pages = None

    def _round_end(self, request: Request, steps_before: int) -> int:
        """A bound on the tokens that the request has in the cache once a round's rows are written."""
        reach = self.speculative.reach
        length = len(request.tokens) - 1 + steps_before * (self.speculative.depth + 1)
        limit = request.max_length - 1  # rows past it are padding
        if self.speculative.branching > 1:  # but a tree's siblings take more slots than positions
            limit += reach
        return min(length + reach, limit, self.max_context)

    def _append(self, request: Request, samples: list[Sample]) -> int:
        """Give a request its new tokens, and count those that it takes. The device may have run past its end."""
        length = len(request.tokens)
        for sample in samples:
            if request.is_finished:
                break
            request.append(sample)
            self._changed[request.id] = request
        return len(request.tokens) - length

    def _preempt(self, request: Request) -> None:
        self._release(request)
        request.change_status(RequestStatus.PREEMPTED)
        self.waiting.prepend(request, self.pages_to_admit(request))
        self.stats.preemptions += 1

    def _release_finished(self) -> None:
        for request in [request for request in self.running.values() if request.is_finished]:
            if not request.held.steps_in_flight and not request.held.is_loading:
                self._release(request)
                request.change_status(RequestStatus.FINISHED)

    def _release(self, request: Request) -> None:
        entry = request.held.entry
        del self.running[entry]
        self.cache.release(request)
        self._free_entries.append(entry)


def _wants_a_round(request: Request) -> bool:
    """Whether it may still want a token after the steps in flight, each of which gives it at least one."""
    held = request.held
    if request.is_finished or held.prefilled < held.prefill_end:
        return False
    return len(request.tokens) + held.steps_in_flight < request.max_length


def _wants_a_chunk(request: Request) -> bool:
    return request.held.prefilled < request.held.prefill_end and request.status is RequestStatus.RUNNING


def _missing_pages(request: Request, tokens: int) -> int:
    return max(cdiv(tokens, PAGE) - len(request.held.pages), 0)
