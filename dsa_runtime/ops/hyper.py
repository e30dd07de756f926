"""Hyper-connections: several residual streams, which every sublayer reads and remixes by weights of its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import hyper as kernels
from dsa_runtime.kernels.arguments import HyperRule, HyperWeights
from dsa_runtime.kernels.rowwise import operand_like
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import quantize, rms_norm


@op("mix", tuned=kernels.remix, fake=lambda update, streams, mixing: torch.empty_like(streams))
def remix(update: Tensor, streams: Tensor, mixing: Tensor) -> Tensor:
    """The streams [rows, count, hidden] after a sublayer's update [rows, hidden].

    `mixing` is float32 [rows, 1 + count, count]: how much of the update, then of each old stream, a new one takes.
    """
    return (mixing.mT @ torch.cat([update[:, None], streams], dim=1).float()).to(streams.dtype)


def _fake_connect(
    update: Tensor, streams: Tensor, mixing: Tensor, weights: HyperWeights, rule: HyperRule, quantized: bool
) -> list[Tensor]:
    results = [torch.empty_like(streams), torch.empty_like(mixing), torch.empty_like(update)]
    if quantized:
        results.extend(operand_like(update))
    return results


def _doubly_stochastic(logits: Tensor, rule: HyperRule) -> Tensor:
    """Sinkhorn's iterations on logits [rows, count, count]. The first takes a softmax along the rows."""
    matrix = logits.softmax(2) + rule.eps
    matrix = matrix / (matrix.sum(1, keepdim=True) + rule.eps)
    for _ in range(rule.iterations - 1):
        matrix = matrix / (matrix.sum(2, keepdim=True) + rule.eps)
        matrix = matrix / (matrix.sum(1, keepdim=True) + rule.eps)
    return matrix


@op("mix", tuned=kernels.hyper_connect, fake=_fake_connect)
def hyper_connect(
    update: Tensor, streams: Tensor, mixing: Tensor, weights: HyperWeights, rule: HyperRule, quantized: bool
) -> list[Tensor]:
    """`remix` for one sublayer's update, then prepare the next sublayer, whose `weights` these are.

    Returns the streams, the next `mixing`, and the next input under its RMS norm. If `quantized`, what `quantize`
    makes of that input follows.
    """
    count = streams.shape[1]
    streams = remix.reference(update, streams, mixing)
    flat = streams.flatten(1).float()
    sizes = [count, count, count * count]
    products = (F.rms_norm(flat, flat.shape[1:], None, rule.norm_eps) @ weights.weight.T).split(sizes, dim=1)
    kinds = zip(products, weights.scales, weights.base.split(sizes), strict=True)
    read, write, between = (product * scale + shift for product, scale, shift in kinds)

    between = _doubly_stochastic(between.unflatten(1, (count, count)), rule)
    next_mixing = torch.cat([2 * write.sigmoid()[:, None], between], dim=1)
    gathered = ((read.sigmoid() + rule.eps)[:, None] @ streams.float())[:, 0].to(update.dtype)
    normed = rms_norm.reference(gathered, weights.gain, rule.norm_eps)
    results = [streams, next_mixing, normed]
    if quantized:
        results.extend(quantize.reference(normed, False))
    return results
