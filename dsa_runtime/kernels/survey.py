"""The sampler's first pass: the best logit and the mass of each slice of a row.

That is all that greedy decoding and logprobs need. It also tells the later kernels which slices they can leave unread.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.launch import begin, launch, multiprocessors, power_of_two
from dsa_runtime.kernels.tiles import from_key, to_key
from dsa_runtime.memory.paging import cdiv

LARGEST_SLICE = 2048  # in logits. It decides the order of the sums, and so the bits of the logprobs
PROGRAMS_PER_SM = 8
LOWEST_RANK = tl.constexpr(-(2**63))


class Survey(NamedTuple):
    """What is known of each slice of some scores. Both are [rows, slices]."""

    bests: Tensor  # int64: the `to_rank` of its best score
    masses: Tensor  # float32: the sum of its scores' exponentials, relative to that of the best


def slicing(vocab: int) -> dict[str, int]:
    """The constants that tell a kernel how a row is cut into slices."""
    size = min(max(power_of_two(vocab), 128), LARGEST_SLICE)
    return {"VOCAB": vocab, "SLICE": size, "SLICES": cdiv(vocab, size)}


def slice_grid(bests: Tensor) -> tuple[int, int]:
    """The grid of a kernel that follows the survey, and whose programs each take some slices of one row.

    It fills the card only once, since even the idle programs of greedy rows take time.
    """
    rows, slices = bests.shape
    most_for_a_row = max(PROGRAMS_PER_SM * multiprocessors(bests.device) // rows, 1)
    return rows, cdiv(slices, cdiv(slices, most_for_a_row))


@triton.jit
def load_logits(logits: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Load logits, with -inf for NaN and beyond the vocabulary."""
    value = tl.load(logits + token, token < VOCAB, float("-inf"))
    return tl.where(value == value, value, float("-inf"))


@triton.jit
def to_rank(value: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An int64 that orders by value, then by lowest token."""
    return (to_key(value).to(tl.int64) << 32) + (0x7FFFFFFF - token)


@triton.jit
def from_rank(rank: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The value and the token that `to_rank` made a rank from."""
    return from_key((rank >> 32).to(tl.int32)), 0x7FFFFFFF - rank.to(tl.int32)


@triton.jit
def best_rank(value: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The highest rank among some values, none of which is NaN."""
    top = tl.max(value)
    return to_rank(top, tl.min(tl.where(value == top, token, 0x7FFFFFFF)))


@triton.jit
def store_survey(bests: tl.tensor, masses: tl.tensor, at: tl.tensor, value: tl.tensor, token: tl.tensor) -> None:
    """Store a slice's best rank and its mass."""
    best = best_rank(value, token)
    tl.store(bests + at, best)
    tl.store(masses + at, tl.sum(tl.where(value > float("-inf"), tl.exp(value - from_rank(best)[0]), 0.0)))


@triton.jit
def load_bests(bests: tl.tensor, row: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """The best rank of each slice of a row. The last one is repeated up to a power of two."""
    part = tl.arange(0, triton.next_power_of_2(SLICES))
    return tl.load(bests + row * SLICES + tl.minimum(part, SLICES - 1))


@triton.jit
def log_mass(ranks: tl.tensor, masses: tl.tensor, row: tl.tensor, SLICES: tl.constexpr) -> tl.tensor:
    """The log of the sum of a row's exponentials, given its `load_bests`."""
    part = tl.arange(0, triton.next_power_of_2(SLICES))
    mass = tl.load(masses + row * SLICES + part, part < SLICES, 0.0)
    top = from_rank(tl.max(ranks))[0]
    return top + tl.log(tl.sum(mass * tl.exp(from_rank(ranks)[0] - top)))


@triton.jit
def without_best(
    ranks: tl.tensor, best: tl.tensor, scores: tl.tensor, VOCAB: tl.constexpr, SLICE: tl.constexpr
) -> tl.tensor:
    """The slices' best ranks, with the best of them replaced by the next one in its slice. It reads only that slice."""
    token = from_rank(best)[1] // SLICE * SLICE + tl.arange(0, SLICE)
    rank = to_rank(load_logits(scores, token, VOCAB), token)
    runner_up = tl.max(tl.where(rank < best, rank, LOWEST_RANK))
    return tl.where(ranks == best, runner_up, ranks)


@triton.jit
def _survey_kernel(
    logits: tl.tensor,
    bests: tl.tensor,
    masses: tl.tensor,
    VOCAB: tl.constexpr,
    SLICE: tl.constexpr,
    SLICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * SLICE + tl.arange(0, SLICE)
    value = load_logits(logits + row * VOCAB, token, VOCAB)
    store_survey(bests, masses, row * SLICES + tl.program_id(1), value, token)


def survey(logits: Tensor) -> Survey:
    """Survey float32 logits [rows, vocab]."""
    rows, vocab = logits.shape
    constants = slicing(vocab)
    shape = rows, constants["SLICES"]
    result = Survey(logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape))
    launch(_survey_kernel, shape, logits, *result, **constants)
    return result
