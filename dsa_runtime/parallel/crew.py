"""The other ranks, as rank 0 sees them. If one is lost, all end."""

import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from dsa_runtime.errors import DsaError
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.parallel.line import encode
from dsa_runtime.parallel.rendezvous import Gathered

Result = TypeVar("Result")

LEAVING_SECONDS = 10  # that ranks get to shut down by themselves
NOTICE_SECONDS = 2  # between a collective's failure and the news of the death that caused it
GLANCE_SECONDS = 0.1  # between two looks at whether a wait should end


class RankLost(DsaError):
    pass


class Crew:
    """A thread watches each line, so a loss is noticed while rank 0 is idle, and while it waits in a collective."""

    def __init__(self, gathered: Gathered, groups: Groups, timeout: float) -> None:
        self.store, self._lines, self.processes = gathered
        self._groups = groups
        self._exchange: object | None = None  # stands for the one that is under way
        self.timeout, self._ending, self._lost = timeout, threading.Lock(), threading.Event()
        self._cause: str | None = None
        self._answers = {rank: SimpleQueue[dict[str, Any]]() for rank in self._lines}
        self._watchers = [threading.Thread(target=self._watch, args=(rank,), daemon=True) for rank in self._lines]
        self._watchers.append(threading.Thread(target=self._watch_progress, daemon=True))
        for watcher in self._watchers:
            watcher.start()

    def tell(self, **message: object) -> None:
        self.check()
        encoded = encode(**message)
        for line in self._lines.values():
            line.send(encoded)

    def hear(self, subject: str) -> list[Any]:
        """Each rank's next answer, which is about `subject`."""
        answers, deadline = dict[int, dict[str, Any]](), time.monotonic() + self.timeout
        for rank, queue in self._answers.items():
            while rank not in answers:
                if time.monotonic() > deadline:
                    self.end(f"Rank {rank} did not answer within parallel.timeout_s={self.timeout:g}")
                self.check()
                with suppress(Empty):
                    answers[rank] = queue.get(timeout=GLANCE_SECONDS)
        return [answer[subject] for answer in answers.values()]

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
            with self.watching(), self.exchanging():
                while thread.is_alive():
                    self.check()
                    thread.join(GLANCE_SECONDS)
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
        if self._cause is not None:
            self._lost.wait()
            raise RankLost(f"{self._cause.rstrip('.')}. All ranks have ended.")

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Ranks cannot resume what one of them left half done, so any failure ends them all."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, RuntimeError):
                self._lost.wait(NOTICE_SECONDS)
                if "Timed out waiting" in str(error):  # gloo's words
                    self.time_out()
            if not self.end(f"Rank 0 stopped: {str(error) or type(error).__name__}") and isinstance(error, Exception):
                self.check()
            raise

    def end(self, cause: str) -> bool:
        """At once. False if they were already ending."""
        if not self._ending.acquire(blocking=False):
            return False
        self._cause = cause
        try:
            self._reap(0)
            if not self.processes:  # a line whose reader has stopped reading must not hold this up
                last = threading.Thread(target=self._say_lost, args=(cause,), daemon=True)
                last.start()
                last.join(1)
            self._hang_up()
            self._groups.abort()
        finally:
            self._lost.set()
        return True

    def dismiss(self, meanwhile: Callable[[], None]) -> None:
        """Let the ranks shut down, as rank 0 does `meanwhile`."""
        if not self._ending.acquire(blocking=False):
            self._lost.wait(LEAVING_SECONDS)
            return
        try:
            self.tell(done=True)
            meanwhile()
            self._reap(LEAVING_SECONDS)
        finally:
            self._reap(0)
            self._hang_up()
            self._lost.set()

    def join_watchers(self) -> None:
        """Once the ranks have ended.

        A watcher that outlived the engine would be the one to free torch's store. Should the interpreter be exiting by
        then, that ends the process in std::terminate.
        """
        for watcher in self._watchers:
            if watcher is not threading.current_thread():  # a finalizer runs on whichever thread collects garbage
                watcher.join(LEAVING_SECONDS)

    def _say_lost(self, cause: str) -> None:
        for line in self._lines.values():
            line.send(encode(lost=cause))

    def _hang_up(self) -> None:
        for line in self._lines.values():
            line.close()

    def _reap(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for process in self.processes.values():
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
        for process in self.processes.values():
            process.wait()

    def _watch(self, rank: int) -> None:
        while (message := self._lines[rank].receive()) is not None and "error" not in message:
            self._answers[rank].put(message)
        self.end(f"Rank {rank} died{self._fate(rank)}" if message is None else f"Rank {rank}: {message['error']}")

    def _watch_progress(self) -> None:
        seen, since = None, time.monotonic()
        while not self._lost.wait(GLANCE_SECONDS):
            state = self._exchange, self._groups.count_calls()
            if state != seen or self._exchange is None:
                seen, since = state, time.monotonic()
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
