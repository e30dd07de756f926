"""The ranks that run an engine's steps, as rank 0 leads them."""

import os
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from datetime import timedelta

import torch

from dsa_runtime.engine.flight import Flight, Results
from dsa_runtime.engine.orders import Orders
from dsa_runtime.engine.runner import Runner
from dsa_runtime.engine.scheduler import Plan
from dsa_runtime.engine.setup import Setup
from dsa_runtime.parallel.crew import Crew
from dsa_runtime.parallel.groups import Groups, join_groups, skipped_groups
from dsa_runtime.parallel.rendezvous import gather_launched, launched_rank, start_workers

WORKER = "dsa_runtime.engine.worker"


class OneRank:
    """Making it settles the capacity, and `load` then builds the runner."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.groups = setup, skipped_groups(setup.layout)

    def load(self) -> None:
        self.runner = Runner(self.setup, self.groups)
        self.streams = self.runner.capture()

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
        self.crew = crew = Crew(gathered, timeout.total_seconds())
        weakref.finalize(self, crew.dismiss, lambda: None)  # for an engine that is never closed
        with self.watching():
            crew.tell(settings=asdict(setup.settings), threads=self._threads, local=local)
            setup.fit(free := min(setup.machine.free_bytes, *crew.hear("free_bytes")))
            crew.tell(free_bytes=free)
            self.groups = join_groups(crew.store, setup.layout, device, timeout, local)
            crew.on_loss = self.groups.abort

    def load(self) -> None:
        self.runner = Runner(self.setup, self.groups)
        self.crew.hear("loaded")
        self.crew.tell(capture=True)
        by_rank = [self.runner.capture(), *self.crew.hear("streams")]
        self.streams = {name: max(counts[name] or 0 for counts in by_rank) or None for name in by_rank[0]}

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
        deadline = time.monotonic() + self.crew.timeout  # torch's own watchdog does not see into a graph
        while results.done is not None and not results.done.query():
            if time.monotonic() > deadline:
                self.crew.time_out()
            self.crew.check()
            time.sleep(0)
        self.crew.check()  # aborted collectives end too, but leave nonsense

    def close(self) -> None:
        def shut_down() -> None:
            self.runner.close()
            self.groups.shut_down()

        self.crew.dismiss(shut_down)
        self.runner.round.graphs.clear()  # after a loss too, which lets the aborts end

    def carry_out(self, orders: Orders) -> Results:
        self.crew.tell(orders=orders.to_json(), replay=bool(self.runner.round.graphs))  # a tool may have set them aside
        return super().carry_out(orders)


def start_ranks(setup: Setup) -> OneRank:
    return SeveralRanks(setup) if setup.settings.parallel.processes > 1 else OneRank(setup)
