"""The trial of the fused all-reduce against NCCL, for results and for speed, on the GPUs that are about to use it."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.graphs.bucketed import GraphPool
from dsa_runtime.graphs.region import Region
from dsa_runtime.graphs.stopwatch import Stopwatch
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper.all_reduce import MAX_ROWS
from dsa_runtime.ops.rowwise import add_rms_norm_fp8
from dsa_runtime.parallel.collectives import Group
from dsa_runtime.parallel.fused import FusedAllReduce

ROWS = 1, 4, 16, 64, 256, MAX_ROWS  # of the messages that are tried
MESSAGES = 3  # of each size, so that both sets of slots are used, and one of them again
CHAIN_REPEATS = 3  # of all messages, in the graph that is checked
TIMED_CALLS = 32  # in a graph
TIMED_REPLAYS = 4  # of which the fastest counts, since a rank may be late for any one
EPS = 1e-5


class _Message(NamedTuple):
    share: Tensor
    expected: list[Tensor]  # what the norm kernel makes of the shares that NCCL gathered, summed by rank


class Trial:
    """One rank's part in the trial. All ranks of the group make the same calls, whatever they find."""

    def __init__(self, fused: FusedAllReduce, group: Group, device: torch.device) -> None:
        self.fused = fused
        self.group = group
        self.device = device
        self._generator = torch.Generator(device).manual_seed(group.rank)
        self._residual = self._random(MAX_ROWS)
        self._gain = self._random(1)[0].float()

    def find_fault(self) -> str | None:
        """Why the fused all-reduce cannot be trusted, if any of its results has other bits than it should."""
        faults = []
        messages = []
        for rows in ROWS:
            for _ in range(MESSAGES):
                share = self._random(rows)
                total = self.group.ordered_sum(share, Backend.HOPPER)
                message = _Message(share, list(self._norm(total)))
                found = self.fused.sum(share), *self._fused_sum_and_norm(share)
                if _differ(found, [total, *message.expected]):
                    faults.append(f"its result for a batch of {rows} differs from NCCL's")
                messages.append(message)
        if self._differs_in_a_graph(messages):
            faults.append("its results in a graph differ from NCCL's")
        return self.find_lost_data() or next(iter(faults), None)

    def find_lost_data(self) -> str | None:
        if self.fused.kernel.failed:
            return f"a rank's data did not arrive within {self.fused.kernel.timeout_s:g} s"
        return None

    def time_fused(self) -> list[float]:
        """Microseconds for each of `ROWS`."""
        return self._time(self._fused_sum_and_norm)

    def time_nccl(self, invariant: bool) -> list[float]:
        """As `time_fused`, for all that would run in its place."""
        all_reduce = partial(self.group.ordered_sum, kernels=Backend.HOPPER) if invariant else self.group.sum
        return self._time(lambda share: self._norm(all_reduce(share)))

    def _differs_in_a_graph(self, messages: list[_Message]) -> bool:
        """Check calls of mixed sizes with nothing between them, as in a round, where one rank can run ahead."""
        chain = messages * CHAIN_REPEATS
        random.Random(0).shuffle(chain)
        differs = torch.zeros((), dtype=torch.bool, device=self.device)

        def run_chain(rows: int) -> None:
            results = [self._fused_sum_and_norm(message.share) for message in chain]
            for found, message in zip(results, chain, strict=True):
                differs.logical_or_(_differ(found, message.expected))

        with self._captured(run_chain, [1]) as [graph]:
            graph.replay()
            return bool(differs)

    def _time(self, sum_and_norm: Callable[[Tensor], object]) -> list[float]:
        share = torch.zeros_like(self._residual)

        def run_calls(rows: int) -> None:
            for _ in range(TIMED_CALLS):
                sum_and_norm(share[:rows])

        with self._captured(run_calls, ROWS) as graphs:
            return [self._replay_microseconds(graph) / TIMED_CALLS for graph in graphs]

    @contextmanager
    def _captured(self, work: Callable[[int], None], sizes: Sequence[int]) -> Iterator[list[torch.cuda.CUDAGraph]]:
        """A graph of `work` for each size."""

        def function(rows: Tensor, max_seq_len: int) -> Tensor:
            work(len(rows))
            return rows

        inputs, outputs = torch.zeros(2, MAX_ROWS, dtype=torch.int32, device=self.device)
        region = Region("all-reduce trial", function, inputs, outputs, sizes, contexts=[0])
        pool = GraphPool(self.device)
        try:
            region.run_every_bucket()
            region.capture(pool, max_streams=None)
            yield [region.graphs[size, 0] for size in sizes]
        finally:
            pool.release()

    def _replay_microseconds(self, graph: torch.cuda.CUDAGraph) -> float:
        stopwatches = [Stopwatch(self.device) for _ in range(TIMED_REPLAYS)]
        for stopwatch in stopwatches:
            with stopwatch:
                graph.replay()
        torch.cuda.synchronize(self.device)
        return min(stopwatch.seconds for stopwatch in stopwatches) * 1e6

    def _norm(self, total: Tensor) -> Sequence[Tensor]:
        return add_rms_norm_fp8.pick(Backend.HOPPER)(total, self._residual[: len(total)], self._gain, EPS)

    def _fused_sum_and_norm(self, share: Tensor) -> list[Tensor]:
        return self.fused.sum_and_norm(share, self._residual[: len(share)], self._gain, EPS, True)

    def _random(self, rows: int) -> Tensor:
        shape = rows, self.fused.kernel.width
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.bfloat16)


def _differ(found: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """Whether any bit does, as a value on the device."""
    pairs = zip(found, expected, strict=True)
    return torch.stack([(this.view(torch.uint8) != that.view(torch.uint8)).any() for this, that in pairs]).any()
