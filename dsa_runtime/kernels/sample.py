"""The sampler. It never sorts, and each of its passes over the logits is spread over the card.

A call is four kernels. The survey finds the top logit, and the next kernel where top-k and top-p cut. The third
estimates each slice's best score under the noise. The last has one program for each row, and picks among the slices.
For a greedy row, the second and the third end at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.cutoff import find_cutoffs
from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.kernels.noise import ESTIMATE_ERROR, noise_state, noisy_scores
from dsa_runtime.kernels.survey import (
    best_rank,
    from_rank,
    load_bests,
    log_mass,
    slice_grid,
    slicing,
    survey,
    to_rank,
    without_best,
)

WARPS = 8  # the same in every kernel that sums a row's masses, so that their logprobs have the same bits
ESTIMATE_WARPS = 4


@triton.jit
def _estimate_kernel(
    logits: tl.tensor,
    bests: tl.tensor,
    cutoffs: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    estimates: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Estimate the best score in some slices of a sampled row. It reads no slice of which the filters keep nothing."""
    # The previous kernel writes only the cutoffs.
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    temperature = tl.load(temperatures + request)
    if temperature > 0:
        sharpness = 1 / temperature
        log_min_p = tl.log(tl.load(min_ps + request))
        state = noise_state(tl.load(seeds + request), tl.load(positions + row))
        top = from_rank(tl.max(load_bests(bests, row, SLICES)))[0]
        begin(PDL)
        cutoff = tl.load(cutoffs + row)
        logits += row * VOCAB
        for part in range(tl.program_id(1), SLICES, tl.num_programs(1)):
            slice_top = from_rank(tl.load(bests + row * SLICES + part))[0]
            estimate = tl.full((), float("-inf"), tl.float32)
            if (slice_top >= cutoff) & ((slice_top - top) * sharpness >= log_min_p):
                token = part * SLICE + tl.arange(0, SLICE)
                score = noisy_scores(logits, token, top, sharpness, cutoff, log_min_p, state, VOCAB, EXACT=False)
                estimate = tl.max(score)
            tl.store(estimates + row * SLICES + part, estimate)
    else:
        begin(PDL)


@triton.jit
def _noisy_best(
    logits: tl.tensor,
    estimates: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    cutoff: tl.tensor,
    log_min_p: tl.tensor,
    state: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
) -> tl.tensor:
    """The token with a row's best exact score. Nearly always, the estimates leave only one slice to look in."""
    parts = tl.arange(0, triton.next_power_of_2(SLICES))
    estimate = tl.load(estimates + parts, parts < SLICES, float("-inf"))
    may_win = estimate > tl.max(estimate) - 2 * ESTIMATE_ERROR
    best = to_rank(tl.full((), float("-inf"), tl.float32), tl.zeros((), tl.int32))
    part = tl.min(tl.where(may_win, parts, SLICES))
    while part < SLICES:
        token = part * SLICE + tl.arange(0, SLICE)
        score = noisy_scores(logits, token, top, sharpness, cutoff, log_min_p, state, VOCAB, EXACT=True)
        best = tl.maximum(best, best_rank(score, token))
        part = tl.min(tl.where(may_win & (parts > part), parts, SLICES))
    return from_rank(best)[1]


@triton.jit
def _sample_kernel(
    logits: tl.tensor,
    bests: tl.tensor,
    masses: tl.tensor,
    estimates: tl.tensor,
    cutoffs: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    alternatives: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Choose one row's token, then list its likeliest tokens."""
    # The previous kernel writes only the estimates.
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    temperature = tl.load(temperatures + request)
    count = tl.minimum(tl.load(alternatives + request).to(tl.int32), WIDTH - 1)
    logits += row * VOCAB
    ranks = load_bests(bests, row, SLICES)
    log_norm = log_mass(ranks, masses, row, SLICES)
    best = tl.max(ranks)
    top, choice = from_rank(best)
    if temperature > 0:
        cutoff = tl.load(cutoffs + row)
        log_min_p = tl.log(tl.load(min_ps + request))
        state = noise_state(tl.load(seeds + request), tl.load(positions + row))
        begin(PDL)
        estimates += row * SLICES
        choice = _noisy_best(logits, estimates, top, 1 / temperature, cutoff, log_min_p, state, VOCAB, SLICE, SLICES)
    else:
        begin(PDL)

    tokens += row * WIDTH
    logprobs += row * WIDTH
    tl.store(tokens, choice)
    tl.store(logprobs, tl.load(logits + choice) - log_norm)
    for place in range(1, count + 1):
        if place > 1:
            ranks = without_best(ranks, best, logits, VOCAB, SLICE)
            best = tl.max(ranks)
        logit, alternative = from_rank(best)
        tl.store(tokens + place, alternative)
        tl.store(logprobs + place, logit - log_norm)
    places = tl.arange(0, triton.next_power_of_2(WIDTH))
    is_unused = (places > count) & (places < WIDTH)
    tl.store(tokens + places, -1, is_unused)
    tl.store(logprobs + places, float("-inf"), is_unused)


@triton.jit
def _logprob_kernel(
    logits: tl.tensor,
    bests: tl.tensor,
    masses: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    logit = tl.load(logits + row * VOCAB + tl.load(targets + row))
    tl.store(out + row, logit - log_mass(load_bests(bests, row, SLICES), masses, row, SLICES))


def logprob(logits: Tensor, targets: Tensor) -> Tensor:
    """The targets' logprobs, summed in the same order as in `sample`."""
    rows, vocab = logits.shape
    out = logits.new_empty(rows)
    bests, masses = survey(logits)
    constants = {"VOCAB": vocab, "SLICES": bests.shape[1]}
    launch(_logprob_kernel, (rows,), logits, bests, masses, targets, out, **constants, num_warps=WARPS)
    return out


def samples_like(logits: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Empty tokens and logprobs [rows, width]."""
    tokens = logits.new_empty(logits.shape[0], width, dtype=torch.int32)
    return tokens, logits.new_empty(tokens.shape)


def sample(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    settings: SamplingSettings,
    alternatives: Tensor,
    width: int,
    *,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    constants = slicing(vocab)
    bests, masses = survey(logits)
    cutoffs = find_cutoffs(logits, bests, requests, settings, backend)

    noise_inputs = cutoffs, requests, positions, settings.temperature, settings.min_p, settings.seed
    estimates = torch.empty_like(masses)
    grid = slice_grid(bests)
    launch(_estimate_kernel, grid, logits, bests, *noise_inputs, estimates, **constants, num_warps=ESTIMATE_WARPS)

    tokens, logprobs = samples_like(logits, width)
    inputs = bests, masses, estimates, *noise_inputs, alternatives
    launch(_sample_kernel, (rows,), logits, *inputs, tokens, logprobs, WIDTH=width, **constants, num_warps=WARPS)
    return tokens, logprobs
