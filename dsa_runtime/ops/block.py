"""The DSpark drafter's attention: grouped queries, each head under an RMS norm, and RoPE over its two halves."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import block as kernels
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops.registry import op


def _rotated(x: Tensor, gain: Tensor, eps: float, frequencies: Tensor, amplitude: float, positions: Tensor) -> Tensor:
    first, second = F.rms_norm(x.unflatten(1, (-1, len(gain))).float(), gain.shape, gain, eps).chunk(2, dim=2)
    angles = positions[:, None, None].float() * frequencies
    cos, sin = amplitude * angles.cos(), amplitude * angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).flatten(1).to(x.dtype)


@op("store context", tuned=kernels.store_context, fake=lambda *_: None, mutates=("pool",))
def store_context(
    key_values: Tensor, gain: Tensor, eps: float, frequencies: Tensor, amplitude: float, pool: Tensor,
    page_table: Tensor, requests: Tensor, positions: Tensor, slots: Tensor,
) -> None:  # fmt: skip
    """Normalize and rotate the keys of key_values [rows, 2 * heads * dim], and store the rows at their positions.

    `gain` is [dim], and `frequencies` [dim / 2] are radians per position. `pool` is [pages, 64, 2 * heads * dim]. The
    last three are a `Batch`'s; a row with a negative slot is skipped.
    """
    live = slots >= 0
    (keys, values), positions = key_values[live].chunk(2, dim=1), positions[live]
    keys = _rotated(keys, gain, eps, frequencies, amplitude, positions)
    pool[page_table[requests[live], positions // PAGE], positions % PAGE] = torch.cat([keys, values], dim=1)


@op("attend block", tuned=kernels.attend_block, fake=lambda queries, *_: queries.new_empty(queries.shape))
def attend_block(
    queries: Tensor, key_values: Tensor, query_gain: Tensor, key_gain: Tensor, eps: float, frequencies: Tensor,
    amplitude: float, pool: Tensor, page_table: Tensor, entries: Tensor, lengths: Tensor, context: int, window: int,
    causal: bool,
) -> Tensor:  # fmt: skip
    """Each request's block of rows attends to itself and to its stored context: [rows, heads * dim], as `queries`.

    The requests have equally many rows, whose positions count on from `lengths`, which are at most `context`. A row
    sees the keys that are fewer than `window` positions back, and unless `causal` its block's later rows. Queries and
    the block's keys are rotated here, as in `store_context`, and none is stored.
    """
    size, dim, rule = len(queries) // len(entries), len(key_gain), (eps, frequencies, amplitude)
    out = []
    for own, rows, entry, length in zip(
        queries.split(size), key_values.split(size), entries.tolist(), lengths.tolist(), strict=True
    ):
        seen = torch.arange(max(length - window + 1, 0), length + size, device=pool.device)
        earlier, positions = seen[:-size], seen[-size:]
        keys, values = rows.chunk(2, dim=1)
        rows = torch.cat([_rotated(keys, key_gain, *rule, positions), values], dim=1)
        rows = torch.cat([pool[page_table[entry, earlier // PAGE], earlier % PAGE], rows])
        back = positions[:, None] - seen
        parts = _rotated(own, query_gain, *rule, positions), *rows.chunk(2, dim=1)
        q, k, v = (part.float().unflatten(1, (-1, dim)).transpose(0, 1) for part in parts)
        scores = (q.unflatten(0, (len(k), -1)) @ k.mT[:, None]) * dim**-0.5
        read = scores.masked_fill((back >= window) | (back < 0) & causal, -torch.inf).softmax(3) @ v[:, None]
        out.append(read.permute(2, 0, 1, 3).flatten(1))
    return torch.cat(out).to(queries.dtype)
