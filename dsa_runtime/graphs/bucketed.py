"""The only code that captures and replays CUDA graphs."""

import gc
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dsa_runtime.errors import DsaError
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.streams import capture_stream, count_streams

Bucket = tuple[int, ...]  # the sizes of one graph

_capturing = threading.Lock()  # torch allows one capture at a time, and CUPTI traces the whole process


class TooManyStreams(DsaError):
    pass


class BucketedGraphs(ABC):
    """What all regions share: a graph for each bucket. Until `capture`, the same buffers and padding run uncaptured.

    A region's function reads no device value on the host, and treats an input of 0 as padding. It may hold collectives,
    so all ranks must capture the same buckets, and run those with the same rows, in the same order.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.graphs: dict[Bucket, torch.cuda.CUDAGraph] = {}
        self.streams: int | None = None  # in a replay, if that was measured
        self.launches = 0  # of graphs

    @abstractmethod
    def buckets(self) -> list[Bucket]:
        """The sizes of each graph."""

    def capture(self, max_streams: int | None) -> int:
        """Capture every bucket into one memory pool, check the streams, and return the bytes that the pool takes.

        Without `max_streams` they are only counted.
        """
        with _capturing:
            taken = self._capture()
            self._check_streams(max_streams)
        return taken

    def release(self) -> None:
        """Destroy the graphs now, whoever still refers to one. NCCL cannot shut down while they hold its kernels."""
        for graph in self.graphs.values():
            graph.reset()
        self.graphs = {}

    @contextmanager
    def uncaptured(self) -> Iterator[None]:
        """Run the function itself meanwhile, so that its ranges and hooks fire."""
        graphs = self.graphs
        self.graphs = {}
        try:
            yield
        finally:
            self.graphs = graphs

    @abstractmethod
    def _input_buffers(self) -> list[torch.Tensor]: ...

    @abstractmethod
    def _buckets_with_all_forks(self) -> list[Bucket]:
        """Those whose streams are counted."""

    @abstractmethod
    def _run(self, *sizes: int) -> None:
        """Run the function from the input buffers to the output buffers."""

    def _launch(self, bucket: Bucket) -> None:
        if self.graphs:
            self.graphs[bucket].replay()
            self.launches += 1
        else:
            self._run(*bucket)

    def _capture(self) -> int:
        # Largest first, so that the smaller graphs fit into the blocks that the larger ones leave.
        buckets = sorted(self.buckets(), reverse=True)
        inputs = self._input_buffers()
        for buffer in inputs:
            buffer.zero_()
        for bucket in buckets:
            self._run(*bucket)  # compiles and loads the kernels, which a capture cannot do
        gc.collect()  # a graph of a dead engine that was collected during capture would end it
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        self.graphs = graphs = {bucket: torch.cuda.CUDAGraph() for bucket in buckets}
        pool, stream = torch.cuda.graph_pool_handle(), capture_stream(graphs.values(), inputs[0].device)
        for bucket, graph in graphs.items():
            with stage(self.name), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self._run(*bucket)
        return torch.cuda.memory_reserved() - before

    def _check_streams(self, most: int | None) -> None:
        # The inputs are still padding, so these replays change nothing.
        self.streams = count_streams(*(self.graphs[bucket].replay for bucket in self._buckets_with_all_forks()))
        if self.streams is not None and most is not None and self.streams > most:
            raise TooManyStreams(
                f"The region {self.name} replays on {self.streams} streams, more than graphs.max_streams={most}. "
                "Raise the bound, or turn overlap off with graphs.max_streams=1."
            )
