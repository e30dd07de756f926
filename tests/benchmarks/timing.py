"""Graph replays on the GPU's clock, and the card's ceilings."""

from functools import cache
from statistics import median
from typing import NamedTuple

import torch


def capture(work):
    work()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def replay_seconds(graph):
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # the timed launch queues behind this one, so the host's delay is not counted
    before.record()
    graph.replay()
    after.record()
    torch.cuda.synchronize()
    return before.elapsed_time(after) / 1e3


def best_seconds(work):
    graph = capture(work)
    return min(replay_seconds(graph) for _ in range(5))


def median_seconds(work, replays=15):
    graph = capture(work)
    return median(replay_seconds(graph) for _ in range(replays))


class Ceilings(NamedTuple):
    bytes: float  # all per second
    fp8: float
    bf16: float

    def microseconds(self, bytes, fp8=0, bf16=0):
        """The least time for that many bytes of memory traffic and operations of each type."""
        return max(bytes / self.bytes, fp8 / self.fp8 + bf16 / self.bf16) * 1e6


@cache
def ceilings():
    with torch.device("cuda"):
        source, matrix, one = torch.randn(2**29), torch.randn(8192, 8192, dtype=torch.bfloat16), torch.ones(1)
    target, small, operations = torch.empty_like(source), matrix.to(torch.float8_e4m3fn), 2 * 8192**3
    fp8 = best_seconds(lambda: torch._scaled_mm(small, small.T, one, one, out_dtype=matrix.dtype, use_fast_accum=True))
    copy = best_seconds(lambda: torch.neg(source, out=target))
    return Ceilings(2 * source.nbytes / copy, operations / fp8, operations / best_seconds(lambda: matrix @ matrix.T))
