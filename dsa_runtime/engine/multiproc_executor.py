"""An engine's several ranks, as rank 0 leads them. `worker.py` has the other side of each exchange."""

import json
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial

import torch

from dsa_runtime.engine import protocol
from dsa_runtime.engine.connect import connect, connecting
from dsa_runtime.engine.executor import Executor
from dsa_runtime.engine.preflight import Preflight
from dsa_runtime.engine.worker import download_weights
from dsa_runtime.engine.workers import Workers
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.parallel.rendezvous import Gathered, gather_launched, launched_rank, start_workers
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.scheduler.output import SchedulerOutput, StepOutput

WORKER = "dsa_runtime.engine.worker"


class MultiprocExecutor(Executor):
    """Rank 0 in this process, and a worker process for each other rank."""

    def __init__(self, checked: Preflight) -> None:
        self.config = config = checked.config
        self.groups = Groups()
        self._threads = _threads_of_each_rank(config)
        self.workers = Workers(_gather(config), self.groups, config.settings.parallel.timeout_s)
        self._teardown = ExitStack()
        self._teardown.callback(self.groups.shut_down)
        self._end = weakref.finalize(self, _end_ranks, self.workers, self._teardown)  # even if it is never closed

        with self.watching():
            self.workers.tell(protocol.Start(json.dumps(config.settings_for_workers()), self._threads))
            has_downloaded = self.workers.outlast(partial(download_weights, config))
            self.workers.hear(protocol.Done, patient=has_downloaded)  # another host may take hours longer

            self.workers.tell(protocol.Connect())
            with connecting(config, self.groups), self.workers.exchanging():
                self.all_reduce = self.workers.outlast(partial(connect, config, self.groups, self.workers.store))
            free_by_rank = [answer.free_bytes for answer in self.workers.hear(protocol.FreeMemory)]
            self._free_bytes = min(config.machine.free_bytes_now(), *free_by_rank)
            self.capacity = checked.memory.once_connected(self._free_bytes).require_capacity(config)

    def load(self) -> dict[str, int | None]:
        self.workers.tell(protocol.BuildModel(self._free_bytes))
        self.runner = ModelRunner(self.config, self.capacity, self.groups)
        self._teardown.callback(self.runner.close)
        self.workers.hear(protocol.Done)

        self.workers.tell(protocol.Capture())
        with self.workers.exchanging():
            streams = self.runner.capture()
        by_rank = [streams, *(answer.by_region for answer in self.workers.hear(protocol.Streams))]

        self.workers.tell(protocol.LoadWeights())
        self.runner.load_weights()
        self.workers.hear(protocol.Done)
        return {region: _most_streams(region, by_rank) for region in streams}

    def launch(self, steps: Sequence[SchedulerOutput]) -> PendingStep:
        with self.workers.exchanging():
            for group, step in enumerate(steps):
                self.workers.tell(protocol.Launch(step), self.config.layout.group_ranks(group))
            self._latest = self.runner.launch(steps[0])
        return self._latest

    def wait(self, pending: PendingStep) -> list[StepOutput]:
        layout = self.config.layout
        first_ranks = [layout.group_ranks(group).start for group in range(1, layout.dp)]
        self.workers.tell(protocol.SendOutput(is_latest=pending is self._latest), first_ranks)
        with self.workers.exchanging():
            while not pending.is_done():
                self.workers.check()
                time.sleep(0)
        answers = self.workers.hear(protocol.RankOutput, ranks=first_ranks)
        self._require_sound_collectives()
        return [pending.output(), *(answer.output for answer in answers)]

    def have_others_copied(self, group: int, steps: int) -> bool:
        self.workers.check()
        finished = self.workers.finished_copy_steps
        return all(finished[rank] >= steps for rank in self.config.layout.group_ranks(group) if rank != 0)

    def worker_outputs(self) -> list[StepOutput]:
        """The other ranks' outputs of the latest step."""
        self.workers.tell(protocol.SendOutput())
        return [answer.output for answer in self.workers.hear(protocol.RankOutput)]

    def time_round(self, requests: int, max_seq_len: int, width: int) -> float:
        with self.workers.exchanging():
            self.workers.tell(protocol.Rehearse(requests, max_seq_len, width))
            stopwatch = self.runner.rehearse_round(requests, max_seq_len, width)
            self.runner.synchronize()
        self._require_sound_collectives()
        return stopwatch.seconds

    @contextmanager
    def uncaptured(self) -> Iterator[None]:
        self.workers.tell(protocol.UseGraphs(False))
        try:
            with self.runner.uncaptured():
                yield
        finally:
            self.workers.tell(protocol.UseGraphs(True))

    @contextmanager
    def watching(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        with self.workers.watching():
            torch.set_num_threads(self._threads)
            try:
                yield
            finally:
                torch.set_num_threads(threads)

    def check_health(self) -> None:
        self.workers.check()

    def close(self) -> None:
        try:
            with self.workers.exchanging():  # a step that is still running may yet lose a rank
                self.runner.synchronize()
        finally:
            self._end()

    def _require_sound_collectives(self) -> None:
        """Those that were given up or aborted end too, but leave nonsense."""
        if self.groups.fused is not None and self.groups.fused.kernel.failed:
            self.workers.time_out()
        self.workers.check()


def _gather(config: RunnerConfig) -> Gathered:
    ranks = config.layout.ranks
    timeout = timedelta(seconds=config.settings.parallel.timeout_s)
    if launched_rank(ranks) is not None:
        return gather_launched(ranks, timeout)
    device = config.execution.device
    gpu_count = torch.cuda.device_count() if device.type == "cuda" else 1
    gpus = [((device.index or 0) + rank) % gpu_count for rank in range(ranks)]
    return start_workers(WORKER, gpus, timeout)


def _threads_of_each_rank(config: RunnerConfig) -> int:
    """They must be the same on every rank, since the number of threads decides how sums are rounded."""
    ranks_here = config.layout.ranks
    if launched_rank(config.layout.ranks) is not None:
        ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores_each = len(os.sched_getaffinity(0)) // ranks_here
    return max(min(torch.get_num_threads(), cores_each), 1)


def _most_streams(region: str, by_rank: list[dict[str, int | None]]) -> int | None:
    """The highest count of any rank that could count a region's streams."""
    counts = [streams[region] for streams in by_rank]
    return max((count for count in counts if count is not None), default=None)


def _end_ranks(workers: Workers, teardown: ExitStack) -> None:
    with teardown:  # after a loss there is no one to dismiss, but the graphs must still go for NCCL's abort to end
        workers.dismiss(meanwhile=teardown.close)
    workers.join_watchers()
