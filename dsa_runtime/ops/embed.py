"""The token embedding."""

import torch
from torch import Tensor

from dsa_runtime.kernels import embed as kernels
from dsa_runtime.ops.registry import op

EVERY_PART = -1


@op("embed", tuned=kernels.embed, fake=kernels.embedded_like)
def embed(weight: Tensor, tokens: Tensor, part: int) -> Tensor:
    """The embeddings [rows, width] of int32 tokens, which may have any stride.

    The vocabulary is cut into parts of len(weight) tokens, and `weight` is the one with the number `part`. Tokens of
    the other parts get zeros, so the sum over all parts is the embedding. With `EVERY_PART`, it stands for each part.
    """
    rows = weight[tokens % len(weight)]
    if part == EVERY_PART:
        return rows
    return torch.where(tokens[:, None] // len(weight) == part, rows, 0)
