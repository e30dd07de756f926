"""The other ranks, as rank 0 sees them. If one is lost, all end."""

import math
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

import torch.distributed as dist

from dsa_runtime.engine.protocol import Answer, Command, Copied, Dismiss, Failed, Lost, encode, receive_answer, sendable
from dsa_runtime.errors import DsaError
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.parallel.rendezvous import Gathered

Result = TypeVar("Result")
Expected = TypeVar("Expected", bound=Answer)

LEAVING_SECONDS = 10  # that ranks get to shut down by themselves
NOTICE_SECONDS = 2  # between a collective's failure and the news of the death that caused it
POLL_SECONDS = 0.1  # between two looks at whether a wait should end


class RankLost(DsaError):
    """A rank has died, failed or stopped answering, so all have ended."""


class Workers:
    """The channels to the other ranks, and any processes that rank 0 has started for them.

    A thread watches each channel, so a loss is noticed while rank 0 is idle, and while it waits in a collective.
    """

    def __init__(self, gathered: Gathered, groups: Groups, timeout: float) -> None:
        self.store = gathered.store
        self.processes = gathered.processes
        self.timeout = timeout
        self.finished_copy_steps = dict.fromkeys(gathered.channels, 0)  # by rank
        self._channels = gathered.channels
        self._groups = groups
        self._exchange: object | None = None  # stands for the one that is under way
        self._ending = threading.Lock()  # taken for good by whoever ends the ranks
        self._ended = threading.Event()
        self._cause: str | None = None
        self._answers = {rank: SimpleQueue[Answer]() for rank in self._channels}
        self._watchers = [threading.Thread(target=self._watch, args=(rank,), daemon=True) for rank in self._channels]
        self._watchers.append(threading.Thread(target=self._watch_progress, daemon=True))
        for watcher in self._watchers:
            watcher.start()

    def tell(self, command: Command, ranks: Container[int] | None = None) -> None:
        """Send a command to these `ranks`, or else to all."""
        self.check()
        encoded = encode(command)
        for rank in self._among(ranks):
            self._channels[rank].send(encoded)

    def hear(
        self, expected: type[Expected], patient: bool = False, ranks: Container[int] | None = None
    ) -> list[Expected]:
        """Each rank's next answer. A `patient` wait has no deadline, and ends early only if a rank is lost."""
        deadline = math.inf if patient else time.monotonic() + self.timeout
        answers: list[Expected] = []
        for rank in self._among(ranks):
            answer = self._next_answer(rank, deadline)
            assert isinstance(answer, expected)
            answers.append(answer)
        return answers

    def outlast(self, work: Callable[[], Result]) -> Result:
        """Do work that no abort can interrupt, such as making a communicator. On a loss its thread is left behind."""
        outcome = Future[Result]()

        def run() -> None:
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            with self.watching():
                while thread.is_alive():
                    self.check()
                    thread.join(POLL_SECONDS)
                return outcome.result()
        finally:
            thread.join(NOTICE_SECONDS)

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        """Meanwhile, all ranks end if this one issues no collective for `timeout`. NCCL itself would wait for ever."""
        self._exchange = object()
        try:
            yield
        finally:
            self._exchange = None

    def time_out(self) -> None:
        self.end(f"A step took longer than parallel.timeout_s={self.timeout:g}, so some rank is stuck")

    def check(self) -> None:
        """Raise if a rank has been lost."""
        if self._cause is not None:
            self._ended.wait()
            raise RankLost(f"{self._cause.rstrip('.')}. All ranks have ended.")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Ranks cannot resume what one of them left half done, so any failure ends them all."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError):
                self._ended.wait(NOTICE_SECONDS)
                if isinstance(error, dist.DistStoreError) or "Timed out waiting" in str(error):  # gloo's words
                    self.time_out()
            is_the_cause = self.end(f"Rank 0 stopped: {str(error) or type(error).__name__}")
            if not is_the_cause and isinstance(error, Exception):
                self.check()
            raise

    def end(self, cause: str) -> bool:
        """End all ranks at once. False if they were already ending."""
        if not self._ending.acquire(blocking=False):
            return False
        self._cause = cause
        try:
            self._reap(0)
            if not self.processes:  # a channel whose reader has stopped reading must not hold this up
                last = threading.Thread(target=self._say_lost, args=(cause,), daemon=True)
                last.start()
                last.join(1)
            self._hang_up()
            self._groups.abort()
        finally:
            self._ended.set()
        return True

    def dismiss(self, meanwhile: Callable[[], None]) -> None:
        """Let the ranks shut down, as rank 0 does `meanwhile`."""
        if not self._ending.acquire(blocking=False):
            self._ended.wait(LEAVING_SECONDS)
            return
        try:
            self.tell(Dismiss())
            meanwhile()
            self._reap(LEAVING_SECONDS)
        finally:
            self._reap(0)
            self._hang_up()
            self._ended.set()

    def join_watchers(self) -> None:
        """Wait for the watching threads, once the ranks have ended.

        A watcher that outlived the engine would be the one to free torch's store. Should the interpreter be exiting by
        then, that ends the process in std::terminate.
        """
        for watcher in self._watchers:
            if watcher is not threading.current_thread():  # a finalizer runs on whichever thread collects garbage
                watcher.join(LEAVING_SECONDS)

    def _among(self, ranks: Container[int] | None) -> list[int]:
        return [rank for rank in sorted(self._channels) if ranks is None or rank in ranks]

    def _next_answer(self, rank: int, deadline: float) -> Answer:
        while True:
            if time.monotonic() > deadline:
                self.end(f"Rank {rank} did not answer within parallel.timeout_s={self.timeout:g}")
            self.check()
            with suppress(Empty):
                return self._answers[rank].get(timeout=POLL_SECONDS)

    def _say_lost(self, cause: str) -> None:
        for channel in self._channels.values():
            channel.send(encode(Lost(sendable(cause))))

    def _hang_up(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _reap(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self.processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
        for process in self.processes.values():
            process.wait()

    def _watch(self, rank: int) -> None:
        while (answer := receive_answer(self._channels[rank])) is not None:
            if isinstance(answer, Failed):
                self.end(f"Rank {rank}: {answer.cause}")
                return
            if isinstance(answer, Copied):
                self.finished_copy_steps[rank] += 1
            else:
                self._answers[rank].put(answer)
        self.end(f"Rank {rank} died{self._fate(rank)}")

    def _watch_progress(self) -> None:
        seen = None
        since = time.monotonic()
        while not self._ended.wait(POLL_SECONDS):
            state = self._exchange, self._groups.count_calls()
            if state != seen or self._exchange is None:
                seen = state
                since = time.monotonic()
            elif time.monotonic() - since > self.timeout:
                self.time_out()

    def _fate(self, rank: int) -> str:
        if rank not in self.processes:
            return ", or its host was lost"
        try:
            status = self.processes[rank].wait(NOTICE_SECONDS / 2)
        except subprocess.TimeoutExpired:
            return ""
        return f" with status {status}" if status >= 0 else f" of signal {-status} ({signal.strsignal(-status)})"
