"""Collectives among some ranks. Each runs on the current stream, so a capture records it and opens no other."""

from datetime import timedelta
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from dsa_runtime.graphs.ranges import stage
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.ops.registry import op, returns_nothing
from dsa_runtime.ops.rowwise import sum_parts

GATHERED_ROWS = 32  # up to here one exchange of whole rows should beat two of their shares
WARM_UP_FACTOR = 8  # between the sizes of the messages that warm a group up

# An op's arguments cannot hold a group, so they hold its number.
_groups: WeakValueDictionary[int, "Group"] = WeakValueDictionary()
_numbers = count()


def _run(collective: Any, options: Any, *tensors: object) -> None:
    options.asyncOp = False
    with stage("collective"):
        if (work := collective(*tensors, options)) is not None:
            _await(work)


def _await(work: Any) -> None:
    """Only gloo's work is waited for on the host. It is done in short spells, between which Ctrl-C gets through."""
    while True:
        try:
            work.wait(timedelta(seconds=1))
        except RuntimeError as error:
            if "Operation timed out" not in str(error):
                raise
        else:
            return


@op("collective", tuned=None, fake=returns_nothing, mutates=("x",))
def all_reduce(x: Tensor, group: int) -> None:
    """Sum in place. The sums are ops, since they are the only collectives that a compiled model holds."""
    _run(_groups[group].backend_for_call().allreduce, c10d.AllreduceOptions(), [x])


@op("collective", tuned=None, fake=lambda x, *_: x.new_empty(x.shape))
def ordered_all_reduce(x: Tensor, group: int, kernels: str) -> Tensor:
    """The sum by rank, in float32. NCCL's order depends on the message's size and on a value's place in it."""
    ranks = _groups[group]
    backend = Backend(kernels)
    if len(x) <= GATHERED_ROWS or x.numel() % ranks.size:
        return sum_parts.pick(backend)(ranks.gather(x).view(ranks.size, -1)).view_as(x)
    return ranks.gather(ranks.ordered_sum_scatter(x.view(ranks.size, -1), backend)).view_as(x)


class Group:
    """Some ranks, and the collectives among them. Tensors are contiguous, and have the same shape on every rank."""

    def __init__(self, backend: Any, rank: int, size: int, graph_backend: Any = None) -> None:
        """`graph_backend` takes the calls that are captured. `nccl.py` says why."""
        self.backend = backend
        self.graph_backend = graph_backend
        self.rank = rank
        self.size = size
        self.calls = 0
        self.aborted = False
        self._number = next(_numbers)
        _groups[self._number] = self

    @property
    def backends(self) -> list[Any]:
        return [backend for backend in (self.backend, self.graph_backend) if backend is not None]

    def backend_for_call(self) -> Any:
        if self.aborted:  # a call would now wait for NCCL's abort, which waits for the graphs
            raise RuntimeError("The group has been aborted.")
        self.calls += 1
        if self.graph_backend is not None and torch.cuda.is_current_stream_capturing():
            return self.graph_backend
        return self.backend

    def sum(self, x: Tensor) -> Tensor:
        """The sum, in place. All ranks get the same bits, and so go on to select, route and sample alike."""
        all_reduce.reference(x, self._number)
        return x

    def ordered_sum(self, x: Tensor, kernels: Backend) -> Tensor:
        """As `sum`, but a row's bits do not depend on the other rows either."""
        return ordered_all_reduce.reference(x, self._number, kernels.value)

    def gather(self, x: Tensor) -> Tensor:
        """The ranks' rows, one rank after another."""
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        _run(self.backend_for_call()._allgather_base, c10d.AllgatherOptions(), out, x)
        return out

    def sum_scatter(self, x: Tensor) -> Tensor:
        """This rank's rows of the sum, for rows in the order of `gather`."""
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        _run(self.backend_for_call()._reduce_scatter_base, c10d.ReduceScatterOptions(), out, x)
        return out

    def ordered_sum_scatter(self, x: Tensor, kernels: Backend) -> Tensor:
        """As `sum_scatter`, but by rank and in float32. So a row's bits do not depend on which rank it goes to."""
        shares = x.new_empty(self.size, x.numel() // self.size)
        _run(self.backend_for_call().alltoall_base, c10d.AllToAllOptions(), shares, x.view_as(shares), [], [])
        return sum_parts.pick(kernels)(shares).view(-1, *x.shape[1:])

    def broadcast(self, x: Tensor, root: int) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = root
        _run(self.backend_for_call().broadcast, options, [x])

    def warm_up(self, largest: Tensor, ordered: bool) -> None:
        """Send messages of all sizes, since NCCL takes the memory for each of its algorithms on the first use."""
        for backend in self.backends:
            group = Group(backend, self.rank, self.size)
            rows = len(largest)
            while rows:
                message = largest[:rows]
                group.sum(message)
                group.sum_scatter(group.gather(message[: cdiv(rows, self.size)]))
                group.broadcast(message, 0)
                if ordered:
                    group.ordered_sum(message, Backend.REFERENCE)
                rows //= WARM_UP_FACTOR

    def shut_down(self) -> None:
        """Free the communicators. gloo's threads end only when its backend is freed, and must not outlive Python."""
        for backend in self.backends:
            backend.shutdown()
        self.backend = self.graph_backend = None


class Skipped(Group):
    """The group of one rank that runs alone. Results have their true shapes, and plausible values that mean nothing."""

    def __init__(self, size: int) -> None:
        super().__init__(None, 0, size)

    def sum(self, x: Tensor) -> Tensor:
        return x

    def ordered_sum(self, x: Tensor, kernels: Backend) -> Tensor:
        """The sum's kernel is this rank's own work, so it still runs."""
        return sum_parts.pick(kernels)(x.view(1, -1)).view_as(x)

    def gather(self, x: Tensor) -> Tensor:
        return torch.cat([x] * self.size)

    def sum_scatter(self, x: Tensor) -> Tensor:
        return x[: len(x) // self.size]

    def ordered_sum_scatter(self, x: Tensor, kernels: Backend) -> Tensor:
        return self.sum_scatter(x)

    def broadcast(self, x: Tensor, root: int) -> None:
        """The buffer keeps what it held."""
