"""The host's side of structured output: threads that answer each pass's question with its token masks."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from dsa_runtime.errors import DsaError
from dsa_runtime.sampling.mask_mailbox import DEVICE_WAIT_SECONDS, MaskMailbox
from dsa_runtime.text.constraint import Constraint
from dsa_runtime.text.vocabulary import Mask

MASK_SECONDS = 2  # for one request's masks in one pass

PendingFailures = Callable[[], dict[int, str]]  # once a pass has ended: why requests' tokens are void, by entry


@dataclass
class _Constrained:
    """A constrained request, from one admission to its end."""

    constraint: Constraint
    failure: str | None = None


class MaskMaker:
    """Makes masks while the model verifies. A slow or broken grammar fails its own request, and the pass goes on.

    The engine's thread cannot make them: it may be blocked in a launch behind the kernel that waits for them.
    """

    def __init__(self, mailbox: MaskMailbox, max_requests: int) -> None:
        self._mailbox = mailbox
        self._requests: dict[int, _Constrained] = {}  # by entry
        self._ticket = 0
        self._is_withdrawn = threading.Event()  # of all questions that have not been asked yet
        self._answering = ThreadPoolExecutor(1, thread_name_prefix="masks")
        # Threads start on demand. With this many, no request queues behind the slow grammars of others.
        self._matching = ThreadPoolExecutor(2 * max_requests, thread_name_prefix="matcher")

    def admit(self, entry: int, constraint: Constraint | None) -> None:
        if constraint is None:
            self._requests.pop(entry, None)
        else:
            self._requests[entry] = _Constrained(constraint)

    @contextmanager
    def answering(self, entries: Iterable[int]) -> Iterator[PendingFailures]:
        """A context in which exactly one pass over these requests is launched."""
        requests = {entry: self._requests[entry] for entry in entries if entry in self._requests}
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

    def _answer(self, ticket: int, requests: dict[int, _Constrained], is_withdrawn: threading.Event) -> dict[int, str]:
        """Answer one pass's question, and return the requests that have failed by then."""
        try:
            windows = self._mailbox.await_question(ticket, is_withdrawn)
            deadline = time.monotonic() + MASK_SECONDS
            jobs = {
                entry: self._matching.submit(request.constraint.masks, windows[entry].new_tokens, windows[entry].paths)
                for entry, request in requests.items()
                if entry in windows and request.failure is None
            }
            for entry, job in jobs.items():
                masks = _masks_or_failure(requests[entry], job, deadline)
                for row, mask in zip(windows[entry].rows, masks, strict=False):
                    self._mailbox.write_mask(row, mask)
        finally:
            self._mailbox.answer(ticket)
        return {entry: request.failure for entry, request in requests.items() if request.failure is not None}

    def _failures(self, ticket: int, entries: list[int], answer: Future[dict[int, str]]) -> dict[int, str]:
        if self._mailbox.has_missed(ticket):
            return dict.fromkeys(entries, f"The host made no token masks within {DEVICE_WAIT_SECONDS} s.")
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
