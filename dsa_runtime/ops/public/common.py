"""What the three public stages share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.graphs.ranges import stage
from dsa_runtime.kernels.launch import device_obstacle
from dsa_runtime.memory.layout import FP8, index_page
from dsa_runtime.ops.checks import Checker

DIM = 128
ROPE = 64
INDEX_PAGE_BYTES = prod(index_page(DIM, FP8)[0])
BF16, F32, I32, I64, U8 = torch.bfloat16, torch.float32, torch.int32, torch.int64, torch.uint8
BYTES = [FP8, U8]  # FP8 values come as either
INDICES = [I32, I64]


class PublicOp(torch.library.CustomOpDef):
    """A torch custom op that also takes the caller's buffers, such as `out=`, by keyword.

    torch lets no custom op return one of its arguments. So a call that names any of `buffers` goes to `with_buffers`,
    which calls a second op that only writes.
    """

    def __init__(
        self,
        name: str,
        allocating: Callable[..., Any],
        fake: Callable[..., Any],
        with_buffers: Callable[..., Any],
        buffers: tuple[str, ...],
        mutates: tuple[str, ...] = (),
    ) -> None:
        schema = torch.library.infer_schema(allocating, mutates_args=mutates)
        super().__init__("dsa_runtime", name, schema, allocating)
        self.register_kernel(None, allocating)
        self.register_fake(fake)
        self.with_buffers = with_buffers
        self.buffers = buffers

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if any(name in keywords for name in self.buffers):
            return self.with_buffers(*arguments, **keywords)
        return super().__call__(*arguments, **keywords)


@contextmanager
def running(op: str, cache: Tensor) -> Iterator[None]:
    """Open the op's NVTX range, and make the cache's GPU current. A GPU that cannot run the kernels is refused."""
    obstacle = device_obstacle(cache.device) if cache.is_cuda else None
    Checker(op, cache).require(obstacle is None, str(obstacle))
    with stage(op), torch.cuda.device(cache.device) if cache.is_cuda else nullcontext():
        yield


def as_values(tensor: Tensor) -> Tensor:
    """Bytes as the FP8 values that they hold, and any other tensor as it is."""
    return tensor.view(FP8) if tensor.dtype == U8 else tensor


def check_index(op: str, cache: Tensor, heads: int) -> Checker:
    """Check an index cache and the number of index heads, and return the checker for the other arguments."""
    check = Checker(op, cache)
    check.tensor("cache", cache, BYTES, None)
    paged = prod(cache.shape[1:]) == INDEX_PAGE_BYTES
    check.require(paged, f"cache must have pages of {INDEX_PAGE_BYTES} bytes, not the shape {list(cache.shape)}")
    check.require(heads in (8, 16, 32, 64), f"there must be 8, 16, 32 or 64 index heads, not {heads}")
    return check
