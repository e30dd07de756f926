"""Hyper-connections: several residual streams, which every sublayer reads and remixes by weights of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import hyper as kernels
from dsa_runtime.kernels.rowwise import operand_like
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import quantize, rms_norm


@op("mix", tuned=kernels.remix, fake=lambda update, streams, mixing: torch.empty_like(streams))
def remix(update: Tensor, streams: Tensor, mixing: Tensor) -> Tensor:
    """The streams [rows, count, hidden] after a sublayer's update [rows, hidden].

    `mixing` is float32 [rows, 1 + count, count]: how much of the update, then of each old stream, a new one takes.
    """
    return (mixing.mT @ torch.cat([update[:, None], streams], dim=1).float()).to(streams.dtype)


def _connected_like(update: Tensor, streams: Tensor, mixing: Tensor, *rest: object) -> list[Tensor]:
    return [*map(torch.empty_like, (streams, mixing, update)), *(operand_like(update) if rest[-1] else ())]


@op("mix", tuned=kernels.hyper_connect, fake=_connected_like)
def hyper_connect(
    update: Tensor, streams: Tensor, mixing: Tensor, weight: Tensor, base: Tensor, scales: Tensor, gain: Tensor,
    norm_eps: float, eps: float, iterations: int, quantized: bool,
) -> list[Tensor]:  # fmt: skip
    """`remix` for the sublayer before. Returns the streams, the next one's `mixing`, and its input under the RMS norm
    with `gain`. If `quantized`, what `quantize` makes of that follows.

    `weight` [(2 + count) * count, count * hidden] and `base` give the logits for reading, for writing and between the
    streams, each kind under one of the three `scales`. All are float32. Sinkhorn's iterations make the last doubly
    stochastic.
    """
    streams, count = remix.reference(update, streams, mixing), streams.shape[1]
    flat, sizes = streams.flatten(1).float(), [count, count, count * count]
    logits = (F.rms_norm(flat, flat.shape[1:], None, norm_eps) @ weight.T).split(sizes, dim=1)
    read, write, between = (
        x * scale + shift for x, scale, shift in zip(logits, scales, base.split(sizes), strict=True)
    )
    between = between.unflatten(1, (count, count)).softmax(2) + eps
    for axis in (1, *(2, 1) * (iterations - 1)):
        between = between / (between.sum(axis, keepdim=True) + eps)
    gathered = ((read.sigmoid() + eps)[:, None] @ streams.float())[:, 0].to(update.dtype)
    x, mixing = rms_norm.reference(gathered, gain, norm_eps), torch.cat([2 * write.sigmoid()[:, None], between], dim=1)
    return [streams, mixing, x, *(quantize.reference(x, False) if quantized else ())]
