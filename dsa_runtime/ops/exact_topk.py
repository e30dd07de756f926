"""Exact, canonical top-k."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.errors import DsaError
from dsa_runtime.kernels import topk as kernels
from dsa_runtime.ops.checks import backend_of
from dsa_runtime.ops.registry import op


def best_positions(scores: Tensor, visible: Tensor, k: int) -> Tensor:
    """The contract of `topk`, for any boolean mask of visible positions."""
    width = scores.shape[1]
    bits = scores.contiguous().view(torch.int32)
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # sorts like the scores, with both zeros equal
    keys = keys.masked_fill(scores.isnan(), 2 - 2**31).masked_fill(~visible, 1 - 2**31)
    # The position breaks every tie, which leaves torch.topk no choice.
    best = ((keys.long() << 32) - torch.arange(width, device=scores.device)).topk(min(k, width), sorted=False).indices
    best = best.masked_fill(~visible.gather(1, best), width).sort().values
    return F.pad(best.masked_fill(best == width, -1), (0, k - best.shape[1]), value=-1).int()


def _fake_topk(scores: Tensor, lengths: Tensor, k: int) -> Tensor:
    return lengths.new_empty(scores.shape[0], k)


@op("select", tuned=kernels.topk, fake=_fake_topk)
def exact_topk(scores: Tensor, lengths: Tensor, k: int) -> Tensor:
    """`topk` without its checks."""
    return best_positions(scores, torch.arange(scores.shape[1], device=scores.device) < lengths[:, None], k)


@torch.library.custom_op("dsa_runtime::exact_topk", mutates_args=())
def _topk_on_any_device(scores: Tensor, lengths: Tensor, k: int) -> Tensor:
    """An op of its own, so that torch.compile does not trace the search for the backend."""
    return exact_topk.pick(backend_of(scores))(scores, lengths, k)


_topk_on_any_device.register_fake(_fake_topk)


def topk(scores: Tensor, lengths: Tensor, k: int) -> Tensor:
    """The positions of each row's best min(k, length) scores, ascending, padded with -1.

    float32 [rows, width], int32 [rows] -> int32 [rows, k]. Ties go to the lowest position, -0.0 ties with 0.0, and NaN
    ranks below -inf. A length is clamped to 0..width. On a GPU, k is at most 8,192.
    """
    for name, tensor, dtype, dims in (("scores", scores, torch.float32, 2), ("lengths", lengths, torch.int32, 1)):
        if not isinstance(tensor, Tensor):
            raise DsaError(f"topk: {name} must be a tensor, not {type(tensor).__name__}.")
        if tensor.dtype != dtype or tensor.dim() != dims:
            raise DsaError(f"topk: {name} must be {dims}-D {dtype}, not {tensor.dtype} {list(tensor.shape)}.")
    if lengths.shape[0] != scores.shape[0]:
        raise DsaError(f"topk: scores has {scores.shape[0]} rows, but lengths has {lengths.shape[0]}.")
    if lengths.device != scores.device:
        raise DsaError(f"topk: scores is on {scores.device}, but lengths is on {lengths.device}.")
    if not isinstance(k, int) or isinstance(k, bool) or k < 1:
        raise DsaError(f"topk: k must be a positive integer, not {k!r}.")
    if scores.is_cuda and k > kernels.MAX_K:
        raise DsaError(f"topk: k is {k}, and the GPU kernel selects at most {kernels.MAX_K}.")
    if scores.numel() == 0:
        return lengths.new_full((scores.shape[0], k), -1)
    return _topk_on_any_device(scores.detach(), lengths, k)
