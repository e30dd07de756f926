"""The trial of the fused all-reduce against NCCL, for results and for speed, on the GPUs that are about to use it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dsa_runtime.graphs.region import Region
from dsa_runtime.graphs.stopwatch import Stopwatch
from dsa_runtime.kernels.hopper.all_reduce import MAX_ROWS
from dsa_runtime.ops.rowwise import add_rms_norm_fp8
from dsa_runtime.parallel.collectives import Group
from dsa_runtime.parallel.fused import FusedAllReduce

ROWS = 1, 4, 16, 64, 256, MAX_ROWS  # of the messages that are tried
CHECKS = 3  # of each size, so that both sets of slots are used, and one of them again
CALLS = 8  # in a timed graph
EPS = 1e-5


class Trial:
    """One rank's part. All ranks of the group make the same calls, whatever they find."""

    def __init__(self, fused: FusedAllReduce, group: Group, device: torch.device) -> None:
        self.fused, self.group, self.device = fused, group, device
        self._generator = torch.Generator(device).manual_seed(group.rank)
        self._residual = self._random(MAX_ROWS)
        self._gain = self._random(1)[0].float()

    def find_fault(self) -> str | None:
        """The first result whose bits are not those of the shares that NCCL gathered, summed by rank."""
        faults = []
        for rows in ROWS:
            for _ in range(CHECKS):
                share, residual = self._random(rows), self._residual[:rows]
                total = self.group.ordered_sum(share, tuned=True)
                expected = total, *add_rms_norm_fp8.tuned(total, residual, self._gain, EPS)
                found = self.fused.sum(share), *self.fused.sum_and_norm(share, residual, self._gain, EPS, True)
                if not all(map(_same_bits, found, expected)):
                    faults.append(f"its result for a batch of {rows} differs from NCCL's")
        if self.fused.kernel.failed:
            return f"a rank's data did not arrive within {self.fused.kernel.timeout_s:g} s"
        return next(iter(faults), None)

    def time_fused(self) -> list[float]:
        """Microseconds for each of `ROWS`."""
        return self._time(partial(self.fused.sum_and_norm, gain=self._gain, eps=EPS, quantized=True))

    def time_nccl(self, invariant: bool) -> list[float]:
        """As `time_fused`, for all that would run in its place."""

        def sum_and_norm(share: Tensor, residual: Tensor) -> object:
            total = self.group.ordered_sum(share, tuned=True) if invariant else self.group.sum(share)
            return add_rms_norm_fp8.tuned(total, residual, self._gain, EPS)

        return self._time(sum_and_norm)

    def _time(self, sum_and_norm: Callable[[Tensor, Tensor], object]) -> list[float]:
        share = torch.zeros_like(self._residual)

        def calls(rows: Tensor, context: int) -> Tensor:
            for _ in range(CALLS):
                sum_and_norm(share[: len(rows)], self._residual[: len(rows)])
            return rows

        inputs, outputs = torch.zeros(2, MAX_ROWS, dtype=torch.int32, device=self.device)
        region = Region("all-reduce trial", calls, inputs, outputs, ROWS, contexts=[0])
        try:
            region.capture(max_streams=None)
            return [self._replay_microseconds(region.graphs[rows, 0]) / CALLS for rows in ROWS]
        finally:
            region.release()

    def _replay_microseconds(self, graph: torch.cuda.CUDAGraph) -> float:
        graph.replay()  # uploads the graph, and brings the ranks into step
        with Stopwatch(self.device) as stopwatch:
            graph.replay()
        torch.cuda.synchronize(self.device)
        return stopwatch.seconds * 1e6

    def _random(self, rows: int) -> Tensor:
        shape = rows, self.fused.kernel.width
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=torch.bfloat16)


def _same_bits(found: Tensor, expected: Tensor) -> bool:
    return torch.equal(found.view(torch.uint8), expected.view(torch.uint8))
