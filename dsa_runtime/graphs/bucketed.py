"""The only code that captures and replays CUDA graphs."""

import gc
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from dsa_runtime.errors import DsaError
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.streams import capture_stream, count_streams

Bucket = tuple[int, ...]  # the sizes of one graph

_capturing = threading.Lock()  # torch allows one capture at a time, and CUPTI traces the whole process


class TooManyStreams(DsaError):
    pass


class GraphPool:
    """The memory and the capture stream that some regions share. So only one of their graphs may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self._handle = torch.cuda.graph_pool_handle()
        self._graphs = [torch.cuda.CUDAGraph(keep_graph=True)]  # the first is for `discarding`, and never instantiated
        self._stream = capture_stream(self._graphs, device)

    def capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        with torch.cuda.graph(graph, self._handle, self._stream, capture_error_mode="thread_local"):
            work()
        return graph

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """A context in which the host does all its work, and the GPU none. A pool can enter it once."""
        with (
            _exclusively(),
            torch.cuda.graph(self._graphs[0], self._handle, self._stream, capture_error_mode="relaxed"),
        ):
            yield

    def release(self) -> None:
        """Destroy the graphs now, whoever still refers to one. NCCL cannot shut down while they hold its kernels."""
        for graph in self._graphs:
            graph.reset()
        self._graphs = []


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

    def run_every_bucket(self) -> None:
        """Run the function on padding. That compiles and loads its kernels, so it belongs before `capture`."""
        for buffer in self._input_buffers():
            buffer.zero_()
        for bucket in self._largest_first():
            self._run(*bucket)

    def capture(self, pool: GraphPool, max_streams: int | None, on_graph: Callable[[], object] = lambda: None) -> None:
        """Capture every bucket, and check the streams. Without `max_streams` they are only counted."""
        with _exclusively():
            for bucket in self._largest_first():
                with stage(self.name):
                    self.graphs[bucket] = pool.capture(partial(self._run, *bucket))
                on_graph()
            self._check_streams(max_streams)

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

    def _largest_first(self) -> list[Bucket]:
        """In this order, each graph fits into the blocks of memory that the earlier ones have left."""
        return sorted(self.buckets(), reverse=True)

    def _check_streams(self, most: int | None) -> None:
        # The inputs are still padding, so these replays change nothing.
        self.streams = count_streams(*(self.graphs[bucket].replay for bucket in self._buckets_with_all_forks()))
        if self.streams is not None and most is not None and self.streams > most:
            raise TooManyStreams(
                f"The region {self.name} replays on {self.streams} streams, more than graphs.max_streams={most}. "
                "Raise the bound, or turn overlap off with graphs.max_streams=1."
            )


@contextmanager
def _exclusively() -> Iterator[None]:
    with _capturing:
        gc.collect()  # a graph of a dead engine that was collected during a capture would end it
        yield
