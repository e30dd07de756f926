"""The logprobs of prompts. They are computed after the mixed round, from the states that it has left."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from dsa_runtime.graphs.ranges import stage
from dsa_runtime.graphs.region import download, upload
from dsa_runtime.sampling.sampler import Sampler, Scores
from dsa_runtime.scheduler.output import PrefillChunk


def score_prompts(sampler: Sampler, states: Tensor, chunks: Sequence[PrefillChunk], row_multiple: int) -> Scores:
    """The scores of all the chunks' scored rows, on their way to the host. `states` begin with the chunks' rows.

    The head gets a multiple of `row_multiple` rows, so that it needs few variants of its kernels.
    """
    starts = accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
    rows = [start + row for chunk, start in zip(chunks, starts, strict=False) for row in range(chunk.scored_rows)]
    targets = [token for chunk in chunks for token in chunk.next_tokens[: chunk.scored_rows]]
    padding = [0] * (-len(rows) % row_multiple)
    with stage("prefill"):
        padded_rows = upload(rows + padding, torch.int32, states.device)
        padded_targets = upload(targets + padding, torch.int32, states.device)
        scores = sampler.score(states[padded_rows], padded_targets, max(chunk.top_logprobs for chunk in chunks))
    return Scores._make(None if field is None else download(field[: len(rows)]) for field in scores)
