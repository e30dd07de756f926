"""The sampler. It never sorts.

Many programs survey a row's logits, which is all that greedy decoding needs. One then walks them as often as that row's
other settings need.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.kernels.launch import begin, launch, power_of_two
from dsa_runtime.kernels.tiles import INF_KEY, from_key, midpoint, to_key
from dsa_runtime.memory.paging import cdiv

# SplitMix64's constants.
GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
_GOLDEN = tl.constexpr(GOLDEN)
_MIX_1 = tl.constexpr(MIX_1)
_MIX_2 = tl.constexpr(MIX_2)
LOWEST = tl.constexpr(-(2**63))
HIGHEST = tl.constexpr(2**63 - 1)
SLICE = 2048  # logits that one program surveys
FINITE = tl.constexpr(1 - INF_KEY.value)  # the key of the lowest finite logit


@triton.jit
def _draw(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Output number `counter` of SplitMix64."""
    x = state + (counter.to(tl.uint64) + 1) * _GOLDEN
    x = (x ^ (x >> 30)) * _MIX_1
    x = (x ^ (x >> 27)) * _MIX_2
    return x ^ (x >> 31)


@triton.jit
def _gumbel(state: tl.tensor, token: tl.tensor) -> tl.tensor:
    """A token's Gumbel noise."""
    u = tl.minimum(((_draw(state, token) >> 32).to(tl.uint32).to(tl.float32) + 0.5) * 2**-32, 1 - 2**-24)
    # The winners have small u, where 1 - u would round away what tells them apart.
    return -tl.log(tl.where(u < 2**-6, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


@triton.jit
def _load(logits: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Load logits, with -inf for NaN and beyond the vocabulary."""
    value = tl.load(logits + token, token < VOCAB, float("-inf"))
    return tl.where(value == value, value, float("-inf"))


@triton.jit
def _rank(value: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An int64 that orders by value, then by lowest token."""
    return (to_key(value).to(tl.int64) << 32) + (0x7FFFFFFF - token)


@triton.jit
def _unrank(rank: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The value and the token of a `_rank`."""
    return from_key((rank >> 32).to(tl.int32)), 0x7FFFFFFF - rank.to(tl.int32)


@triton.jit
def _best_below(logits: tl.tensor, bound: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The highest rank that is lower than `bound`."""
    best = tl.full((BLOCK,), LOWEST, tl.int64)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        rank = _rank(_load(logits, token, VOCAB), token)
        best = tl.where((rank < bound) & (rank > best), rank, best)
    return tl.max(best)


@triton.jit
def _weigh(
    logits: tl.tensor, pivot: tl.tensor, top: tl.tensor, sharpness: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The mass of the logits from the key `pivot` up, and the nearest keys on either side. Sharpness 0 counts."""
    mass = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), INF_KEY, tl.int32)
    below = tl.full((BLOCK,), -INF_KEY, tl.int32)
    for start in range(0, VOCAB, BLOCK):
        value = _load(logits, start + tl.arange(0, BLOCK), VOCAB)
        key = to_key(value)
        kept = key >= pivot
        mass += tl.where(kept, tl.exp((value - top) * sharpness), 0.0)
        above = tl.where(kept, tl.minimum(above, key), above)
        below = tl.where(kept, below, tl.maximum(below, key))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _cutoff(
    logits: tl.tensor, low: tl.tensor, wanted: tl.tensor, top: tl.tensor, sharpness: tl.tensor, VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest key, from `low` up, that still has the wanted mass at or above it."""
    high = to_key(top)
    while low < high:
        mass, above, below = _weigh(logits, midpoint(low, high), top, sharpness, VOCAB, BLOCK)
        low = tl.where(mass >= wanted, above, low)
        high = tl.where(mass >= wanted, high, below)
    return low


@triton.jit
def _draw_sample(
    logits: tl.tensor, top: tl.tensor, request: tl.tensor, position: tl.tensor, temperature: tl.tensor,
    top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, seeds: tl.tensor, scores: tl.tensor, VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The rank of the best filtered logit with its noise. All of those go to `scores`, if it is given."""
    sharpness = 1 / temperature
    top_k = tl.load(top_ks + request)
    top_p = tl.load(top_ps + request)
    floor = tl.full((), FINITE, tl.int32)
    if top_k > 0:
        floor = _cutoff(logits, floor, top_k.to(tl.float32), top, 0.0, VOCAB, BLOCK)
    if top_p < 1:
        wanted = top_p * _weigh(logits, floor, top, sharpness, VOCAB, BLOCK)[0]
        floor = _cutoff(logits, floor, wanted, top, sharpness, VOCAB, BLOCK)
    least = tl.log(tl.load(min_ps + request))
    seed = tl.load(seeds + request).to(tl.uint64, bitcast=True)
    state = _draw(_draw(seed, tl.zeros((), tl.int32)), position)
    best = tl.full((BLOCK,), LOWEST, tl.int64)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        value = _load(logits, token, VOCAB)
        scaled = (value - top) * sharpness
        score = tl.where((to_key(value) >= floor) & (scaled >= least), scaled + _gumbel(state, token), float("-inf"))
        best = tl.maximum(best, _rank(score, token))
        if scores is not None:
            tl.store(scores + token, score, token < VOCAB)
    return tl.max(best)


@triton.jit
def _log_norm(logits: tl.tensor, top: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The log of the sum of the logits' exponentials, of which `top` is the largest."""
    return top + tl.log(_weigh(logits, tl.full((), FINITE, tl.int32), top, 1.0, VOCAB, BLOCK)[0])


@triton.jit
def _survey_kernel(
    logits: tl.tensor, bests: tl.tensor, masses: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A slice's best rank, and its mass relative to that logit."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = _load(logits + row * VOCAB, token, VOCAB)
    at = row * tl.num_programs(1) + tl.program_id(1)
    best = tl.max(_rank(value, token))
    tl.store(bests + at, best)
    tl.store(masses + at, tl.sum(tl.where(value > float("-inf"), tl.exp(value - _unrank(best)[0]), 0.0)))


@triton.jit
def _surveyed(bests: tl.tensor, masses: tl.tensor, row: tl.tensor, SLICES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row's best rank, and the log of its whole mass."""
    part = tl.arange(0, triton.next_power_of_2(SLICES))
    ranks = tl.load(bests + row * SLICES + tl.minimum(part, SLICES - 1))
    mass = tl.load(masses + row * SLICES + part, part < SLICES, 0.0)
    best = tl.max(ranks)
    top = _unrank(best)[0]
    return best, top + tl.log(tl.sum(mass * tl.exp(_unrank(ranks)[0] - top)))


@triton.jit
def _sample_kernel(
    logits: tl.tensor, bests: tl.tensor, masses: tl.tensor, requests: tl.tensor, positions: tl.tensor,
    temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, seeds: tl.tensor,
    alternatives: tl.tensor, tokens: tl.tensor, logprobs: tl.tensor, VOCAB: tl.constexpr, SLICES: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Choose one row's token, then list its likeliest tokens."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    position = tl.load(positions + row)
    logits += row * VOCAB
    ceiling = tl.full((), HIGHEST, tl.int64)
    best, log_norm = _surveyed(bests, masses, row, SLICES)
    top, choice = _unrank(best)
    temperature = tl.load(temperatures + request)
    if temperature > 0:
        best = _draw_sample(
            logits, top, request, position, temperature, top_ks, top_ps, min_ps, seeds, None, VOCAB, BLOCK
        )
        choice = _unrank(best)[1]

    tokens += row * WIDTH
    logprobs += row * WIDTH
    tl.store(tokens, choice)
    tl.store(logprobs, tl.load(logits + choice) - log_norm)
    count = tl.load(alternatives + request).to(tl.int32)
    for place in range(1, WIDTH):
        alternative = -1
        logprob = float("-inf")
        if place <= count:
            ceiling = _best_below(logits, ceiling, VOCAB, BLOCK)
            logit, alternative = _unrank(ceiling)
            logprob = logit - log_norm
        tl.store(tokens + place, alternative)
        tl.store(logprobs + place, logprob)


@triton.jit
def _propose_kernel(
    logits: tl.tensor, bests: tl.tensor, masses: tl.tensor, requests: tl.tensor, positions: tl.tensor,
    temperatures: tl.tensor, top_ks: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor, seeds: tl.tensor,
    noisy: tl.tensor, tokens: tl.tensor, chances: tl.tensor, VOCAB: tl.constexpr, SLICES: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """List one row's best tokens under its noise."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    position = tl.load(positions + row)
    scores = logits + row * VOCAB
    temperature = tl.load(temperatures + request)
    best, log_norm = _surveyed(bests, masses, row, SLICES)
    if temperature > 0:
        best = _draw_sample(
            scores, _unrank(best)[0], request, position, temperature, top_ks, top_ps, min_ps, seeds,
            noisy + row * VOCAB, VOCAB, BLOCK,
        )  # fmt: skip
        scores = noisy + row * VOCAB
        tl.debug_barrier()
        log_norm = _log_norm(scores, _unrank(best)[0], VOCAB, BLOCK)
    for place in range(WIDTH):
        if place > 0:
            best = _best_below(scores, best, VOCAB, BLOCK)
        score, token = _unrank(best)
        tl.store(tokens + row * WIDTH + place, token)
        tl.store(chances + row * WIDTH + place, tl.minimum(score - log_norm, 0.0))


@triton.jit
def _logprob_kernel(
    logits: tl.tensor, bests: tl.tensor, masses: tl.tensor, targets: tl.tensor, out: tl.tensor, VOCAB: tl.constexpr,
    SLICES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    tl.store(
        out + row, tl.load(logits + row * VOCAB + tl.load(targets + row)) - _surveyed(bests, masses, row, SLICES)[1]
    )


def _survey_then(kernel: object, logits: Tensor, arguments: Sequence[object], width: int) -> None:
    """Survey the logits in slices, then launch `kernel` with one program for each row."""
    rows, vocab = logits.shape
    block = min(max(power_of_two(vocab), 128), 8192)
    slices = cdiv(vocab, SLICE)
    bests = logits.new_empty(rows, slices, dtype=torch.int64)
    masses = logits.new_empty(rows, slices)
    launch(_survey_kernel, (rows, slices), logits, bests, masses, VOCAB=vocab, BLOCK=min(block, SLICE))
    launch(
        kernel, (rows,), logits, bests, masses, *arguments, VOCAB=vocab, SLICES=slices, WIDTH=width, BLOCK=block,
        num_warps=min(block // 128, 16),
    )  # fmt: skip


def logprob(logits: Tensor, targets: Tensor) -> Tensor:
    """The targets' logprobs, summed in the same order as in `sample`."""
    out = logits.new_empty(len(logits))
    _survey_then(_logprob_kernel, logits, [targets, out], 1)
    return out


def samples_like(logits: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Empty tokens and logprobs [rows, width]."""
    tokens = logits.new_empty(logits.shape[0], width, dtype=torch.int32)
    return tokens, logits.new_empty(tokens.shape)


def sample(
    logits: Tensor, requests: Tensor, positions: Tensor, settings: SamplingSettings, alternatives: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    tokens, logprobs = samples_like(logits, width)
    _survey_then(_sample_kernel, logits, [requests, positions, *settings, alternatives, tokens, logprobs], width)
    return tokens, logprobs


def propose(
    logits: Tensor, requests: Tensor, positions: Tensor, settings: SamplingSettings, count: int
) -> tuple[Tensor, Tensor]:
    noisy = torch.empty_like(logits)
    tokens, chances = samples_like(logits, count)
    _survey_then(_propose_kernel, logits, [requests, positions, *settings, noisy, tokens, chances], count)
    return tokens, chances
