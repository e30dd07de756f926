"""The unit of capture: a function over static buffers, whose work is padded to a bucket."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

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


class TokenGrid(NamedTuple):
    """Buckets for each combination of these sizes, which are in ascending order."""

    tokens: Sequence[int]
    requests: Sequence[int]
    contexts: Sequence[int]

    def holds(self, work: Bucket) -> bool:
        return all(sizes and size <= sizes[-1] for size, sizes in zip(work, self, strict=True))


class TokenRegion(BucketedGraphs):
    """A function of named vectors, whose buckets bound its tokens, requests and context.

    A call takes the first of the `grids` that holds its work, and in that the smallest bucket. The last holds any work.

    `function(inputs, context)` gets as much of each input buffer as `input_lengths(requests, tokens)` says for the
    bucket. It returns the first rows of each output buffer.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Mapping[str, Tensor], int], Sequence[Tensor]],
        inputs: Mapping[str, Tensor],
        input_lengths: Callable[[int, int], Mapping[str, int]],
        outputs: Sequence[Tensor],
        grids: Sequence[TokenGrid],
    ) -> None:
        super().__init__(name)
        self.function = function
        self.inputs = inputs
        self.input_lengths = input_lengths
        self.outputs = outputs
        self.grids = grids

    def __call__(self, values: Mapping[str, Sequence[int]], requests: int, tokens: int, context: int) -> None:
        """The results are in the output buffers, until the next call overwrites them."""
        tokens, requests, context = self._bucket_for((tokens, requests, context))
        with stage(self.name):
            for name, buffer in self._inputs_of(requests, tokens).items():
                _fill(buffer, values[name])
            self._launch((tokens, requests, context))

    def buckets(self) -> list[Bucket]:
        return sorted({self._bucket_for(sizes) for grid in self.grids for sizes in product(*grid)})

    def _bucket_for(self, work: Bucket) -> Bucket:
        grid = next(grid for grid in self.grids if grid.holds(work))
        return tuple(map(_round_up, work, grid))

    def _input_buffers(self) -> list[Tensor]:
        return list(self.inputs.values())

    def _buckets_with_all_forks(self) -> list[Bucket]:
        """The smallest and the largest of those with the longest context."""
        longest = self.grids[-1].contexts[-1]
        at_the_longest = [bucket for bucket in self.buckets() if bucket[2] == longest]
        return sorted({at_the_longest[0], at_the_longest[-1]})

    def _run(self, *sizes: int) -> None:
        tokens, requests, context = sizes
        for buffer, result in zip(self.outputs, self.function(self._inputs_of(requests, tokens), context), strict=True):
            buffer[: len(result)] = result

    def _inputs_of(self, requests: int, tokens: int) -> dict[str, Tensor]:
        return {name: self.inputs[name][:length] for name, length in self.input_lengths(requests, tokens).items()}


def _round_up(size: int, buckets: Sequence[int]) -> int:
    return buckets[bisect_left(buckets, size)]


def _fill(buffer: Tensor, values: Sequence[int]) -> None:
    """Write host values and then padding into a buffer, without waiting for the device."""
    padded = torch.zeros(len(buffer), dtype=buffer.dtype, device="cpu", pin_memory=buffer.is_cuda)
    padded.numpy()[: len(values)] = values
    buffer.copy_(padded, non_blocking=True)
