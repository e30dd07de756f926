"""The unit of capture: a function over static buffers, whose work is padded to a bucket."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import product

import torch
from torch import Tensor

from dsa_runtime.graphs.bucketed import Bucket, BucketedGraphs
from dsa_runtime.graphs.ranges import stage


def upload(values: Sequence[object], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host values as a device tensor, without waiting for the device."""
    return torch.tensor(values, dtype=dtype, device="cpu", pin_memory=device.type == "cuda").to(
        device, non_blocking=True
    )


def download(tensor: Tensor) -> Tensor:
    """A copy on the host, which holds the values once the work that has been queued so far is done."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Region(BucketedGraphs):
    """A function of one vector, run at the smallest bucket of rows and context that holds the work.

    `function(inputs, context)` returns a row of output for each row of input. Regions nest by calling each other's
    functions. With `widths`, each bucket has a graph for each of those, and the function takes it as a third argument.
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
        super().__init__(name)
        self.function = function
        self.inputs = inputs
        self.outputs = outputs
        self.rows = sorted(rows)
        self.contexts = sorted(contexts)
        self.widths = sorted(widths)

    def __call__(self, values: Sequence[int], context: int, width: int = 0) -> Tensor:
        """The result is a view of the output buffer, which the next call overwrites."""
        rows = _round_up(len(values), self.rows)
        context = _round_up(context, self.contexts)
        with stage(self.name):
            _fill(self.inputs[:rows], values)
            self._launch((rows, context, width) if self.widths else (rows, context))
        return self.outputs[: len(values)]

    def buckets(self) -> list[Bucket]:
        axes = [self.rows, self.contexts, self.widths] if self.widths else [self.rows, self.contexts]
        return list(product(*axes))

    def _input_buffers(self) -> list[Tensor]:
        return [self.inputs]

    def _buckets_with_all_forks(self) -> list[Bucket]:
        """The fewest and the most rows, at the longest context."""
        sizes = (self.contexts[-1], self.widths[0]) if self.widths else (self.contexts[-1],)
        return [(rows, *sizes) for rows in sorted({self.rows[0], self.rows[-1]})]

    def _run(self, *sizes: int) -> None:
        rows, *other_sizes = sizes
        self.outputs[:rows] = self.function(self.inputs[:rows], *other_sizes)


class TokenRegion(BucketedGraphs):
    """A function of named vectors, run at the smallest bucket of requests, tokens and context that holds the work.

    `function(inputs, requests, tokens, context)` gets the whole input buffers, and the bucket's sizes. It returns a
    tensor for each output buffer, with a row for each request.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        inputs: Mapping[str, Tensor],
        outputs: Sequence[Tensor],
        requests: Sequence[int],
        tokens: Sequence[int],
        contexts: Sequence[int],
    ) -> None:
        super().__init__(name)
        self.function = function
        self.inputs = inputs
        self.outputs = outputs
        self.requests = sorted(requests)
        self.tokens = sorted(tokens)
        self.contexts = sorted(contexts)

    def __call__(
        self, values: Mapping[str, Sequence[int]], requests: int, tokens: int, context: int
    ) -> Sequence[Tensor]:
        """The result is the output buffers, which the next call overwrites."""
        bucket = _round_up(requests, self.requests), _round_up(tokens, self.tokens), _round_up(context, self.contexts)
        with stage(self.name):
            for name, buffer in self.inputs.items():
                _fill(buffer, values[name])
            self._launch(bucket)
        return self.outputs

    def buckets(self) -> list[Bucket]:
        return list(product(self.requests, self.tokens, self.contexts))

    def _input_buffers(self) -> list[Tensor]:
        return list(self.inputs.values())

    def _buckets_with_all_forks(self) -> list[Bucket]:
        """The fewest and the most rows, at the longest context."""
        smallest = self.requests[0], self.tokens[0], self.contexts[-1]
        largest = self.requests[-1], self.tokens[-1], self.contexts[-1]
        return sorted({smallest, largest})

    def _run(self, *sizes: int) -> None:
        for buffer, result in zip(self.outputs, self.function(self.inputs, *sizes), strict=True):
            buffer[: len(result)] = result


def _round_up(size: int, buckets: Sequence[int]) -> int:
    return buckets[bisect_left(buckets, size)]


def _fill(buffer: Tensor, values: Sequence[int]) -> None:
    """Write host values and then padding into a buffer, without waiting for the device."""
    padded = [*values, *[0] * (len(buffer) - len(values))]
    buffer.copy_(torch.tensor(padded, dtype=buffer.dtype, device="cpu", pin_memory=buffer.is_cuda), non_blocking=True)
