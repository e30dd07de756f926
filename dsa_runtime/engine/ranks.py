"""The ranks that run an engine's steps, as rank 0 leads them."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial

import torch

from dsa_runtime.engine.connect import connect
from dsa_runtime.engine.flight import Flight, Results
from dsa_runtime.engine.orders import Orders
from dsa_runtime.engine.setup import Setup
from dsa_runtime.parallel.all_reduce_choice import Choice
from dsa_runtime.parallel.crew import Crew
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.parallel.rendezvous import gather_launched, launched_rank, start_workers
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.scheduler.scheduler import Plan

WORKER = "dsa_runtime.engine.worker"


class OneRank:
    """Making it settles the capacity, and `load` then builds the runner."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.groups = setup, Groups.skipped(setup.layout)
        self.all_reduce: Choice | None = None

    def load(self) -> None:
        self.runner = ModelRunner(self.setup, self.groups)
        self.streams = self.runner.capture()
        self.runner.load_weights()

    def watching(self) -> AbstractContextManager[None]:
        """Around all that involves the other ranks."""
        return nullcontext()

    def check(self) -> None:
        """Raise if another rank has been lost."""

    def launch(self, plan: Plan) -> Flight:
        orders = Orders.of(plan, self.setup.layout.layer_split)
        return Flight(plan, orders.chunks, self.carry_out(orders))

    def wait(self, results: Results) -> None:
        if results.done is not None:
            results.done.synchronize()

    def close(self) -> None:
        self.runner.close()

    def carry_out(self, orders: Orders) -> Results:
        return self.runner.launch(orders)


class SeveralRanks(OneRank):
    """`worker.py` has the other side of each exchange."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.groups, device, ranks = setup, Groups(), setup.execution.device, setup.layout.ranks
        timeout = timedelta(seconds=setup.settings.parallel.timeout_s)
        if local := launched_rank(ranks) is None:
            gpus = torch.cuda.device_count() if device.type == "cuda" else 1
            gathered = start_workers(WORKER, [((device.index or 0) + n) % gpus for n in range(ranks)], timeout)
        else:
            gathered = gather_launched(ranks, timeout)
        # The same on every rank, since the number of threads decides how sums are rounded.
        neighbours = ranks if local else int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._threads = max(min(torch.get_num_threads(), len(os.sched_getaffinity(0)) // neighbours), 1)
        self.crew = crew = Crew(gathered, self.groups, timeout.total_seconds())
        self._teardown = ExitStack()
        self._teardown.callback(self.groups.shut_down)
        self._end = weakref.finalize(self, _end_ranks, crew, self._teardown)  # also for an engine that is never closed
        with self.watching():
            crew.tell(settings=setup.settings_for_workers(), threads=self._threads)
            crew.hear("ready")
            self.all_reduce = crew.outlast(partial(connect, setup, self.groups, crew.store))
            setup.fit(free := min(setup.machine.free_bytes_now(), *crew.hear("free_bytes")))
            crew.tell(free_bytes=free)

    def load(self) -> None:
        self.runner = ModelRunner(self.setup, self.groups)
        self._teardown.callback(self.runner.close)
        self.crew.hear("built")
        self.crew.tell(capture=True)
        with self.crew.exchanging():
            own_streams = self.runner.capture()
        by_rank = [own_streams, *self.crew.hear("streams")]
        self.streams = {name: max(streams[name] or 0 for streams in by_rank) or None for name in own_streams}
        self.crew.tell(load=True)
        self.runner.load_weights()
        self.crew.hear("loaded")

    @contextmanager
    def watching(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        with self.crew.watching():
            torch.set_num_threads(self._threads)
            try:
                yield
            finally:
                torch.set_num_threads(threads)

    def check(self) -> None:
        self.crew.check()

    def wait(self, results: Results) -> None:
        with self.crew.exchanging():
            while results.done is not None and not results.done.query():
                self.crew.check()
                time.sleep(0)
        if self.groups.fused is not None and self.groups.fused.kernel.failed:
            self.crew.time_out()
        self.crew.check()  # aborted collectives end too, but leave nonsense

    def close(self) -> None:
        try:
            with self.crew.exchanging():  # a step that is still running may yet lose a rank
                self.runner.synchronize()
        finally:
            self._end()

    def carry_out(self, orders: Orders) -> Results:
        replay = bool(self.runner.round.graphs)  # a tool may have set the graphs aside
        with self.crew.exchanging():
            self.crew.tell(orders=orders.to_json(), replay=replay)
            return super().carry_out(orders)


def _end_ranks(crew: Crew, teardown: ExitStack) -> None:
    with teardown:  # after a loss there is no one to dismiss, but the graphs must still go for NCCL's abort to end
        crew.dismiss(meanwhile=teardown.close)
    crew.join_watchers()


def start_ranks(setup: Setup) -> OneRank:
    return SeveralRanks(setup) if setup.settings.parallel.processes > 1 else OneRank(setup)
