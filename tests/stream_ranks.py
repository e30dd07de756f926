"""The fused all-reduce's ranks as streams of one process, which run side by side on one GPU."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import torch

from dsa_runtime.kernels.hopper.all_reduce import EMPTY, AllReduceKernel, inbox_words
from dsa_runtime.parallel.fused import FusedAllReduce


@contextmanager
def process_for_streams():
    """Yields a way to call a function in a process where no two streams share a hardware queue.

    In a shared queue, one rank's second kernel would hold up another's first.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, CUDA_DEVICE_MAX_CONNECTIONS="32"):
            pool.submit(torch.set_default_device, "cuda").result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


class StreamRanks:
    """They run only in graphs, since loading a kernel or taking memory may wait for a rank that is waiting."""

    def __init__(self, count, width, timeout_s=5):
        self.streams = [torch.cuda.Stream() for _ in range(count)]
        self.ranks = self._connected(count, width, timeout_s)
        loader = self._connected(count, width, timeout_s=0)[0]
        loader.sum(torch.zeros(1, width, dtype=torch.bfloat16))
        torch.cuda.synchronize()

    @staticmethod
    def _connected(count, width, timeout_s):
        inboxes = torch.full((count, inbox_words(count, width)), EMPTY, dtype=torch.int32)
        addresses = [inbox.data_ptr() for inbox in inboxes]
        kernels = [AllReduceKernel(rank, addresses, width, inboxes.device, timeout_s) for rank in range(count)]
        for kernel in kernels:
            kernel.max_blocks //= 2 * count  # room for every rank's kernel and, launched early, its next
        return [FusedAllReduce(kernel, inboxes) for kernel in kernels]

    def capture(self, work):
        """A graph of work(rank, fused) for each rank, and what the calls returned."""
        graphs, results = [torch.cuda.CUDAGraph() for _ in self.ranks], []
        for rank, (graph, fused) in enumerate(zip(graphs, self.ranks, strict=True)):
            with torch.cuda.graph(graph):
                results.append(work(rank, fused))
        return graphs, results

    def replay(self, graphs):
        for graph, stream in zip(graphs, self.streams, strict=False):
            with torch.cuda.stream(stream):
                graph.replay()

    def run(self, work):
        graphs, results = self.capture(work)
        torch.cuda.synchronize()
        self.replay(graphs)
        torch.cuda.synchronize()
        return results

    @property
    def failed(self):
        return any(fused.kernel.failed for fused in self.ranks)
