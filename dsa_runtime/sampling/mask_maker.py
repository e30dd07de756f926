"""The host's side of structured output: threads that answer each pass's question with its token masks."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from dsa_runtime.errors import DsaError
from dsa_runtime.sampling.mask_mailbox import DEVICE_WAIT_SECONDS, MaskMailbox, Window
from dsa_runtime.scheduler.output import Place
from dsa_runtime.text.constraint import Constraint
from dsa_runtime.text.vocabulary import Mask

MASK_SECONDS = 2  # for one request's masks in one pass
# The whole batch waits for a request's masks, so it has a budget for all of them: a sum, and some more for each mask.
# It counts the time of the request's own thread, so a busy host fails nobody.
BUDGET_SECONDS = 5
BUDGET_MS_PER_MASK = 10

PendingFailures = Callable[[], dict[Place, str]]  # once a pass has ended: why requests' tokens are void


@dataclass
class _Constrained:
    """A constrained request, from one admission to its end."""

    constraint: Constraint
    failure: str | None = None
    seconds_left: float = BUDGET_SECONDS

    def masks(self, window: Window) -> list[Mask | None]:
        """The masks for one pass, which are charged to the request's budget."""
        started = time.thread_time()
        masks = self.constraint.masks(window.new_tokens, window.paths)
        self.seconds_left -= time.thread_time() - started
        self.seconds_left += len(masks) * BUDGET_MS_PER_MASK / 1000
        if self.seconds_left < 0:
            budget = f"{BUDGET_SECONDS} s and {BUDGET_MS_PER_MASK} ms for each mask"
            raise DsaError(f"The grammar's token masks have taken more than {budget}. Simplify it.")
        return masks


class MaskMaker:
    """Makes masks while the model verifies. A slow or broken grammar fails its own request, and the pass goes on.

    The engine's thread cannot make them: it may be blocked in a launch behind the kernel that waits for them.
    """

    def __init__(self, mailbox: MaskMailbox) -> None:
        self._mailbox = mailbox
        self._requests: dict[Place, _Constrained] = {}
        self._ticket = 0
        self._is_withdrawn = threading.Event()  # of all questions that have not been asked yet
        self._answering = ThreadPoolExecutor(1, thread_name_prefix="masks")
        # Threads start on demand. With this many, no request queues behind the slow grammars of others.
        self._matching = ThreadPoolExecutor(2 * mailbox.max_requests, thread_name_prefix="matcher")

    def admit(self, place: Place, constraint: Constraint | None) -> None:
        if constraint is None:
            self._requests.pop(place, None)
        else:
            self._requests[place] = _Constrained(constraint)

    @contextmanager
    def answering(self, places: Iterable[Place]) -> Iterator[PendingFailures]:
        """A context in which exactly one pass over these requests is launched."""
        requests = {place: self._requests[place] for place in places if place in self._requests}
        if not requests:
            self._mailbox.set_ticket(0)
            yield dict
            return

        self._ticket += 1
        self._mailbox.set_ticket(self._ticket)
        answer = self._answering.submit(self._answer, self._ticket, requests, self._is_withdrawn)
        try:
            yield partial(self._failures, self._ticket, list(requests), answer)
        except BaseException:  # the pass may never ask
            self._is_withdrawn.set()
            self._is_withdrawn = threading.Event()
            raise

    def close(self) -> None:
        self._is_withdrawn.set()
        self._answering.shutdown(wait=False)
        self._matching.shutdown(wait=False)

    def _answer(
        self, ticket: int, requests: dict[Place, _Constrained], is_withdrawn: threading.Event
    ) -> dict[Place, str]:
        """Answer one pass's question, and return the requests that have failed by then."""
        try:
            windows = self._mailbox.await_question(ticket, is_withdrawn)
            deadline = time.monotonic() + MASK_SECONDS
            jobs = {
                place: self._matching.submit(request.masks, windows[place])
                for place, request in requests.items()
                if place in windows and request.failure is None
            }
            for place, job in jobs.items():
                masks = _masks_or_failure(requests[place], job, deadline)
                for row, mask in zip(windows[place].rows, masks, strict=False):
                    self._mailbox.write_mask(row, mask)
        finally:
            self._mailbox.answer(ticket)
        return {place: request.failure for place, request in requests.items() if request.failure is not None}

    def _failures(self, ticket: int, places: list[Place], answer: Future[dict[Place, str]]) -> dict[Place, str]:
        if self._mailbox.has_missed(ticket):
            return dict.fromkeys(places, f"The host made no token masks within {DEVICE_WAIT_SECONDS} s.")
        return answer.result()


def _masks_or_failure(request: _Constrained, job: Future[list[Mask | None]], deadline: float) -> list[Mask | None]:
    """A request that fails gets no masks. Its rows keep stale ones, and what they sample is dropped."""
    try:
        return job.result(deadline - time.monotonic())
    except TimeoutError:
        request.failure = f"The grammar took more than {MASK_SECONDS} s to allow a token. Simplify it."
    except DsaError as error:
        request.failure = str(error)
    except Exception as error:
        request.failure = f"The grammar could not go on: {error!r}."
    return []
