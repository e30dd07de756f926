"""What a request's settings do to the logits before a token is sampled from them."""

import torch
from torch import Tensor

from dsa_runtime.kernels import logits as kernels
from dsa_runtime.kernels.logits import LogitsTables
from dsa_runtime.ops.registry import op


@op("process logits", tuned=kernels.process_logits, fake=lambda logits, *_: torch.empty_like(logits))
def process_logits(
    logits: Tensor, requests: Tensor, positions: Tensor, drafts: Tensor, tables: LogitsTables, masks: Tensor | None
) -> Tensor:
    """New float32 logits [rows, vocab]. A plain request's rows keep their bits.

    In this order, it adds the bias, applies the repetition penalty, subtracts the frequency and presence penalties,
    suppresses stop tokens before the least length, and sets a constrained request's forbidden tokens to -inf.

    `positions` are those of the tokens being chosen. `drafts` is int32 [rows, any]: the tokens that a row follows but
    `counts` does not hold yet, with -1 for none. `masks` is int32 [rows, words].
    """
    tokens = torch.arange(logits.shape[1], device=logits.device)
    modes = tables.modes[requests, None]
    marks = tables.marks[requests]
    uses = tables.counts[requests].scatter_add(1, drafts.clamp_min(0).long(), (drafts >= 0).int())

    out = logits + tables.biases[requests]
    repetition = tables.repetition_penalties[requests, None]
    is_repeat = (uses > 0) | (marks & kernels.IN_PROMPT != 0)
    out = torch.where(is_repeat, torch.where(out > 0, out / repetition, out * repetition), out)
    out -= uses * tables.frequency_penalties[requests, None]
    out -= (uses > 0) * tables.presence_penalties[requests, None]

    is_too_early = positions < tables.min_lengths[requests]
    out.masked_fill_(is_too_early[:, None] & (marks & kernels.STOPS != 0), kernels.SUPPRESSED)
    if masks is not None:
        is_forbidden = masks[:, tokens // 32] >> tokens % 32 & 1 == 0
        out.masked_fill_(is_forbidden & (modes == kernels.CONSTRAINED), -torch.inf)
    return torch.where(modes == kernels.PLAIN, logits, out)
