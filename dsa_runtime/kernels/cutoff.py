"""Where top-k and top-p cut a row of logits. Nothing is sorted.

The Triton kernel bisects, and one program reads the whole row for each step. `hopper/cutoff.cu` is far faster.
"""

import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import cutoff as hopper
from dsa_runtime.kernels.launch import begin, launch, power_of_two
from dsa_runtime.kernels.survey import from_rank, load_bests, load_logits
from dsa_runtime.kernels.tiles import INF_KEY, from_key, midpoint, to_key

FINITE = tl.constexpr(1 - INF_KEY.value)  # the key of the lowest finite logit


@triton.jit
def _weigh(
    logits: tl.tensor, pivot: tl.tensor, top: tl.tensor, sharpness: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass of the logits from the key `pivot` up, and the nearest keys on either side. Sharpness 0 counts."""
    mass = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), INF_KEY, tl.int32)
    below = tl.full((BLOCK,), -INF_KEY, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        value = load_logits(logits, start + tl.arange(0, BLOCK), VOCAB)
        key = to_key(value)
        kept = key >= pivot
        mass += tl.where(kept, tl.exp((value - top) * sharpness), 0.0)
        above = tl.where(kept, tl.minimum(above, key), above)
        below = tl.where(kept, below, tl.maximum(below, key))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _bisect(
    logits: tl.tensor,
    low: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The highest key, from `low` up, that still has the wanted mass at or above it."""
    high = to_key(top)
    while low < high:
        mass, above, below = _weigh(logits, midpoint(low, high), top, sharpness, VOCAB, BLOCK)
        low = tl.where(mass >= wanted, above, low)
        high = tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _cutoff_kernel(
    logits: tl.tensor,
    bests: tl.tensor,
    requests: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    cutoffs: tl.tensor,
    VOCAB: tl.constexpr,
    SLICES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    temperature = tl.load(temperatures + request)
    cutoff = tl.full((), FINITE, tl.int32)
    if temperature > 0:
        logits += row * VOCAB
        top = from_rank(tl.max(load_bests(bests, row, SLICES)))[0]
        top_k = tl.load(top_ks + request)
        top_p = tl.load(top_ps + request)
        if top_k > 0:
            cutoff = _bisect(logits, cutoff, top_k.to(tl.float32), top, 0.0, VOCAB, BLOCK)
        if top_p < 1:
            sharpness = 1 / temperature
            wanted = top_p * _weigh(logits, cutoff, top, sharpness, VOCAB, BLOCK)[0]
            cutoff = _bisect(logits, cutoff, wanted, top, sharpness, VOCAB, BLOCK)
    tl.store(cutoffs + row, from_key(cutoff))


def find_cutoffs(
    logits: Tensor, bests: Tensor, requests: Tensor, settings: SamplingSettings, backend: Backend
) -> Tensor:
    """For each row, the value from which up top-k and top-p keep its logits. It is always above -inf.

    The previous launch must be the `survey` that wrote `bests`.
    """
    rows, vocab = logits.shape
    cutoffs = logits.new_empty(rows)
    if backend is Backend.HOPPER and hopper.fits(logits):
        hopper.cutoffs_into(cutoffs, logits, bests, requests, settings)
        return cutoffs
    block = min(max(power_of_two(vocab), 128), 8192)
    filters = settings.temperature, settings.top_k, settings.top_p
    constants = {"VOCAB": vocab, "SLICES": bests.shape[1], "BLOCK": block}
    warps = min(block // 128, 16)
    launch(_cutoff_kernel, (rows,), logits, bests, requests, *filters, cutoffs, **constants, num_warps=warps)
    return cutoffs
