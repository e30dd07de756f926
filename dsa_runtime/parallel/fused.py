"""The all-reduce of small messages on one host, in one kernel with the norm that follows it.

Its bits are those of `Group.ordered_sum` and then the norm kernel: the same on every rank, and in any batch.
"""

from itertools import count
from weakref import WeakValueDictionary

from torch import Tensor

from dsa_runtime.kernels.hopper.all_reduce import MAX_ROWS, AllReduceKernel
from dsa_runtime.kernels.rowwise import operand_like
from dsa_runtime.ops.registry import op

# An op's arguments cannot hold a kernel, so they hold its number.
_kernels: WeakValueDictionary[int, AllReduceKernel] = WeakValueDictionary()
_numbers = count()


@op("collective", tuned=None, fake=lambda share, _: share.new_empty(share.shape))
def fused_all_reduce(share: Tensor, kernel: int) -> Tensor:
    """The sum of the ranks' BF16 shares [rows, width], in float32 and by rank."""
    total = share.new_empty(share.shape)
    _kernels[kernel](share, total)
    return total


def _norm_outputs(share: Tensor, residual: Tensor, gain: Tensor, eps: float, quantized: bool, _: int) -> list[Tensor]:
    return [share.new_empty(share.shape), share.new_empty(share.shape), *(operand_like(share) if quantized else ())]


@op("collective", tuned=None, fake=_norm_outputs)
def fused_all_reduce_norm(
    share: Tensor, residual: Tensor, gain: Tensor, eps: float, quantized: bool, kernel: int
) -> list[Tensor]:
    """What `add_rms_norm`, or `add_rms_norm_fp8` if `quantized`, makes of `fused_all_reduce`'s sum."""
    out, total, *operand = outputs = _norm_outputs(share, residual, gain, eps, quantized, kernel)
    _kernels[kernel](share, total, residual, gain, eps, out, *operand)
    return outputs


class FusedAllReduce:
    """One rank's end of it, for messages of up to `max_rows` rows."""

    def __init__(self, kernel: AllReduceKernel, memory: object) -> None:
        """`memory` holds the kernel's inboxes, and is kept alive."""
        self.kernel = kernel
        self._memory = memory
        self.max_rows = MAX_ROWS
        self._number = next(_numbers)
        _kernels[self._number] = kernel

    def sum(self, share: Tensor) -> Tensor:
        return fused_all_reduce.reference(share, self._number)

    def sum_and_norm(self, share: Tensor, residual: Tensor, gain: Tensor, eps: float, quantized: bool) -> list[Tensor]:
        return fused_all_reduce_norm.reference(share, residual, gain, eps, quantized, self._number)
