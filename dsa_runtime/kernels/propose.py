"""A tree's guesses at a sample: the best few tokens under its noise, with their chances.

It begins as `sample.py` does. But the runners-up and the chances need every exact score, so it keeps them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.arguments import SamplingSettings
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.cutoff import find_cutoffs
from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.kernels.noise import noise_state, noisy_scores
from dsa_runtime.kernels.sample import WARPS, samples_like
from dsa_runtime.kernels.survey import (
    from_rank,
    load_bests,
    log_mass,
    slice_grid,
    slicing,
    store_survey,
    survey,
    without_best,
)


@triton.jit
def _perturb_kernel(
    logits: tl.tensor,
    bests: tl.tensor,
    cutoffs: tl.tensor,
    requests: tl.tensor,
    positions: tl.tensor,
    temperatures: tl.tensor,
    min_ps: tl.tensor,
    seeds: tl.tensor,
    scores: tl.tensor,
    score_bests: tl.tensor,
    score_masses: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write and survey the scores in some slices of a sampled row."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    request = tl.load(requests + row)
    temperature = tl.load(temperatures + request)
    if temperature > 0:
        sharpness = 1 / temperature
        log_min_p = tl.log(tl.load(min_ps + request))
        state = noise_state(tl.load(seeds + request), tl.load(positions + row))
        top = from_rank(tl.max(load_bests(bests, row, SLICES)))[0]
        cutoff = tl.load(cutoffs + row)
        logits += row * VOCAB
        for part in range(tl.program_id(1), SLICES, tl.num_programs(1)):
            token = part * SLICE + tl.arange(0, SLICE)
            score = noisy_scores(logits, token, top, sharpness, cutoff, log_min_p, state, VOCAB, EXACT=True)
            tl.store(scores + row * VOCAB + token, score, token < VOCAB)
            store_survey(score_bests, score_masses, row * SLICES + part, score, token)


@triton.jit
def _propose_kernel(
    logits: tl.tensor,
    bests: tl.tensor,
    masses: tl.tensor,
    scores: tl.tensor,
    score_bests: tl.tensor,
    score_masses: tl.tensor,
    requests: tl.tensor,
    temperatures: tl.tensor,
    tokens: tl.tensor,
    chances: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """List one row's best scores. Those of a greedy row are its logits."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    if tl.load(temperatures + tl.load(requests + row)) == 0:
        scores = logits
        score_bests = bests
        score_masses = masses
    ranks = load_bests(score_bests, row, SLICES)
    log_norm = log_mass(ranks, score_masses, row, SLICES)
    best = tl.max(ranks)
    for place in range(WIDTH):
        if place > 0:
            ranks = without_best(ranks, best, scores + row * VOCAB, VOCAB, SLICE)
            best = tl.max(ranks)
        score, token = from_rank(best)
        tl.store(tokens + row * WIDTH + place, token)
        tl.store(chances + row * WIDTH + place, tl.minimum(score - log_norm, 0.0))


def propose(
    logits: Tensor, requests: Tensor, positions: Tensor, settings: SamplingSettings, count: int, *, backend: Backend
) -> tuple[Tensor, Tensor]:
    rows, vocab = logits.shape
    constants = slicing(vocab)
    bests, masses = survey(logits)
    cutoffs = find_cutoffs(logits, bests, requests, settings, backend)

    noise_inputs = cutoffs, requests, positions, settings.temperature, settings.min_p, settings.seed
    scored = torch.empty_like(logits), torch.empty_like(bests), torch.empty_like(masses)
    launch(_perturb_kernel, slice_grid(bests), logits, bests, *noise_inputs, *scored, **constants, num_warps=WARPS)

    tokens, chances = samples_like(logits, count)
    inputs = bests, masses, *scored, requests, settings.temperature
    launch(_propose_kernel, (rows,), logits, *inputs, tokens, chances, WIDTH=count, **constants, num_warps=WARPS)
    return tokens, chances
