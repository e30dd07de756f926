"""Logits processing: biases, penalties, `min_tokens` and token masks, in one pass over each row."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.memory.paging import cdiv

# The bits of `LogitsTables.marks`.
IN_PROMPT = 1
STOPS = 2
# The values of `LogitsTables.modes`.
PLAIN = 0
PROCESSED = 1
CONSTRAINED = 2
# The logit of a stop token before `min_tokens`. It is finite, so that a grammar which allows nothing else still ends.
SUPPRESSED = -1e30

_IN_PROMPT = tl.constexpr(IN_PROMPT)
_STOPS = tl.constexpr(STOPS)
_PLAIN = tl.constexpr(PLAIN)
_CONSTRAINED = tl.constexpr(CONSTRAINED)
_SUPPRESSED = tl.constexpr(SUPPRESSED)
MASK_WORDS = 64  # that one program reads, for 32 tokens each


class LogitsTables(NamedTuple):
    """What each entry of the request table asks for. Only `modes` means anything for a plain request."""

    modes: Tensor  # int32 [entries]
    biases: Tensor  # float32 [entries, vocab]
    counts: Tensor  # int32 [entries, vocab]: a token's uses in the output
    marks: Tensor  # int8 [entries, vocab]
    repetition_penalties: Tensor  # float32 [entries]
    frequency_penalties: Tensor  # float32 [entries]
    presence_penalties: Tensor  # float32 [entries]
    min_lengths: Tensor  # int32 [entries]: the first position that may hold a stop token


@triton.jit(do_not_specialize=["drafts_of_a_row"])
def _process_logits_kernel(
    logits: tl.tensor, requests: tl.tensor, positions: tl.tensor, drafts: tl.tensor, modes: tl.tensor,
    biases: tl.tensor, counts: tl.tensor, marks: tl.tensor, repetition_penalties: tl.tensor,
    frequency_penalties: tl.tensor, presence_penalties: tl.tensor, min_lengths: tl.tensor, masks: tl.tensor,
    out: tl.tensor, drafts_of_a_row: tl.int32, VOCAB: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and each 32 * WORDS tokens."""
    begin(PDL)
    row = tl.program_id(0).to(tl.int64)
    word = tl.program_id(1) * WORDS + tl.arange(0, WORDS)[:, None]
    bit = tl.arange(0, 32)[None, :]
    token = 32 * word + bit
    is_token = token < VOCAB
    logit = tl.load(logits + row * VOCAB + token, is_token)
    entry = tl.load(requests + row).to(tl.int64)
    mode = tl.load(modes + entry)

    if mode != _PLAIN:
        in_table = entry * VOCAB + token
        logit += tl.load(biases + in_table, is_token)
        mark = tl.load(marks + in_table, is_token)
        uses = tl.load(counts + in_table, is_token)
        for draft in range(drafts_of_a_row):
            uses += (token == tl.load(drafts + row * drafts_of_a_row + draft)).to(tl.int32)

        repetition = tl.load(repetition_penalties + entry)
        is_repeat = (uses > 0) | ((mark & _IN_PROMPT) != 0)
        logit = tl.where(is_repeat, tl.where(logit > 0, logit / repetition, logit * repetition), logit)
        logit -= uses * tl.load(frequency_penalties + entry)
        logit -= tl.where(uses > 0, tl.load(presence_penalties + entry), 0.0)

        is_too_early = tl.load(positions + row) < tl.load(min_lengths + entry)
        logit = tl.where(is_too_early & ((mark & _STOPS) != 0), _SUPPRESSED, logit)

    if masks is not None:  # noqa: SIM102 (the first test is made when the kernel is compiled)
        if mode == _CONSTRAINED:
            words_of_a_row: tl.constexpr = (VOCAB + 31) // 32
            allowed = tl.load(masks + row * words_of_a_row + word, word < words_of_a_row)
            logit = tl.where((allowed >> bit) & 1 != 0, logit, float("-inf"))
    tl.store(out + row * VOCAB + token, logit, is_token)


def process_logits(
    logits: Tensor, requests: Tensor, positions: Tensor, drafts: Tensor, tables: LogitsTables, masks: Tensor | None
) -> Tensor:
    rows, vocab = logits.shape
    out = torch.empty_like(logits)
    grid = rows, cdiv(vocab, 32 * MASK_WORDS)
    arguments = logits, requests, positions, drafts, *tables, masks, out, drafts.shape[1]
    launch(_process_logits_kernel, grid, *arguments, VOCAB=vocab, WORDS=MASK_WORDS)
    return out
