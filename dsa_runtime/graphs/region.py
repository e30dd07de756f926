"""The unit of capture: the only code that pads, captures and replays."""

import gc
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import torch
from torch import Tensor

from dsa_runtime.errors import DsaError
from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.streams import capture_stream, count_streams

_capturing = threading.Lock()  # torch allows one capture at a time, and CUPTI traces the whole process


class TooManyStreams(DsaError):
    pass


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host values as a device tensor, without waiting for the device."""
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda").to(
        device, non_blocking=True
    )


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which holds the values once the work that has been queued so far is done."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Region:
    """A function over static buffers, run at the smallest bucket of rows and context that holds the work.

    `function(inputs, context)` returns a row of output for each row of input. It reads no device value on the host,
    and treats an input of 0 as padding. Regions nest by calling each other's functions. Until `capture`, the same
    buffers and padding run uncaptured.

    With `widths`, each bucket has a graph for each of those, and the function takes it as a third argument.

    A function may hold collectives, so all ranks must run, capture and replay the same buckets in the same order.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Tensor],
        inputs: Tensor,
        outputs: Tensor,
        rows: Sequence[int],
        contexts: Sequence[int],
        widths: Sequence[int] = (),
    ) -> None:
        self.name = name
        self.function = function
        self.inputs = inputs
        self.outputs = outputs
        self.rows = sorted(rows)
        self.contexts = sorted(contexts)
        self.widths = sorted(widths)
        self.graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}
        self.streams: int | None = None  # in a replay, if that was measured
        self.launches = 0  # of graphs

    def __call__(self, values: Sequence[int], context: int, width: int = 0) -> Tensor:
        """The result is a view of the output buffer, which the next call overwrites."""
        rows = self.rows[bisect_left(self.rows, len(values))]
        context = self.contexts[bisect_left(self.contexts, context)]
        bucket = (rows, context, width) if self.widths else (rows, context)
        padded = [*values, *[0] * (rows - len(values))]
        with stage(self.name):
            staged = torch.tensor(padded, dtype=self.inputs.dtype, device="cpu", pin_memory=self.inputs.is_cuda)
            self.inputs[:rows].copy_(staged, non_blocking=True)
            if self.graphs:
                self.graphs[bucket].replay()
                self.launches += 1
            else:
                self._run(*bucket)
        return self.outputs[: len(values)]

    def buckets(self) -> list[tuple[int, ...]]:
        """The sizes of each graph."""
        axes = [self.rows, self.contexts, self.widths] if self.widths else [self.rows, self.contexts]
        return list(product(*axes))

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

    def _capture(self) -> int:
        # Largest first, so that the smaller graphs fit into the blocks that the larger ones leave.
        buckets = sorted(self.buckets(), reverse=True)
        self.inputs.zero_()
        for bucket in buckets:
            self._run(*bucket)  # compiles and loads the kernels, which a capture cannot do
        gc.collect()  # a graph of a dead engine that was collected during capture would end it
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        self.graphs = graphs = {bucket: torch.cuda.CUDAGraph() for bucket in buckets}
        pool, stream = torch.cuda.graph_pool_handle(), capture_stream(graphs.values(), self.inputs.device)
        for bucket, graph in graphs.items():
            with stage(self.name), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self._run(*bucket)
        return torch.cuda.memory_reserved() - before

    def _check_streams(self, most: int | None) -> None:
        # The longest context has all the forks. The inputs are still padding, so these replays change nothing.
        sizes = (self.contexts[-1], self.widths[0]) if self.widths else (self.contexts[-1],)
        graphs = [self.graphs[rows, *sizes] for rows in sorted({self.rows[0], self.rows[-1]})]
        self.streams = count_streams(*(graph.replay for graph in graphs))
        if self.streams is not None and most is not None and self.streams > most:
            raise TooManyStreams(
                f"The region {self.name} replays on {self.streams} streams, more than graphs.max_streams={most}. "
                "Raise the bound, or turn overlap off with graphs.max_streams=1."
            )

    def _run(self, rows: int, *sizes: int) -> None:
        self.outputs[:rows] = self.function(self.inputs[:rows], *sizes)
