"""The DSpark drafter's attention: grouped queries, each head under an RMS norm, and RoPE over its two halves."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import draft_attention as kernels
from dsa_runtime.kernels.arguments import DraftBlocks, DraftCache, HeadRotation
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops.registry import op, returns_nothing


def _rotated(x: Tensor, gain: Tensor, rotation: HeadRotation, positions: Tensor) -> Tensor:
    """x [rows, heads * dim] with each head normalized and rotated."""
    heads = x.unflatten(1, (-1, len(gain))).float()
    first, second = F.rms_norm(heads, gain.shape, gain, rotation.eps).chunk(2, dim=2)
    angles = positions[:, None, None].float() * rotation.frequencies
    cos = rotation.amplitude * angles.cos()
    sin = rotation.amplitude * angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2).flatten(1).to(x.dtype)


@op("store context", tuned=kernels.store_context, fake=returns_nothing, mutates=("pages",))
def store_context(
    key_values: Tensor,
    gain: Tensor,
    rotation: HeadRotation,
    cache: DraftCache,
    requests: Tensor,
    positions: Tensor,
    slots: Tensor,
) -> None:
    """Normalize and rotate the keys of key_values [rows, 2 * heads * dim], and store the rows in the draft cache.

    `gain` is [dim]. The last three are a `Batch`'s. A row goes to its position, unless its slot is negative.
    """
    live = slots >= 0
    positions = positions[live]
    keys, values = key_values[live].chunk(2, dim=1)
    keys = _rotated(keys, gain, rotation, positions)
    pages = cache.page_table[requests[live], positions // PAGE]
    cache.pages[pages, positions % PAGE] = torch.cat([keys, values], dim=1)


def _by_head(x: Tensor, dim: int) -> Tensor:
    """[rows, heads * dim] as float32 [heads, rows, dim]."""
    return x.float().unflatten(1, (-1, dim)).transpose(0, 1)


@op("attend block", tuned=kernels.attend_block, fake=lambda queries, *_: queries.new_empty(queries.shape))
def attend_block(
    queries: Tensor,
    key_values: Tensor,
    query_gain: Tensor,
    key_gain: Tensor,
    rotation: HeadRotation,
    cache: DraftCache,
    blocks: DraftBlocks,
    sliding_window: int,
    causal: bool,
) -> Tensor:
    """Each request's draft block attends to itself and to the draft cache: [rows, heads * dim], as `queries`.

    A row sees the keys that are fewer than `sliding_window` positions back, and unless `causal` its block's later rows.
    Queries and the block's keys are rotated here, as in `store_context`, and none is stored.
    """
    block_rows = len(queries) // len(blocks.entries)
    dim = len(key_gain)
    out = []
    for request, (entry, length) in enumerate(zip(blocks.entries.tolist(), blocks.lengths.tolist(), strict=True)):
        rows = slice(request * block_rows, (request + 1) * block_rows)
        key_positions = torch.arange(max(length - sliding_window + 1, 0), length + block_rows, device=queries.device)
        earlier = key_positions[:-block_rows]
        positions = key_positions[-block_rows:]

        new_keys, new_values = key_values[rows].chunk(2, dim=1)
        new = torch.cat([_rotated(new_keys, key_gain, rotation, positions), new_values], dim=1)
        cached = cache.pages[cache.page_table[entry, earlier // PAGE], earlier % PAGE]
        keys, values = (_by_head(half, dim) for half in torch.cat([cached, new]).chunk(2, dim=1))
        rotated_queries = _by_head(_rotated(queries[rows], query_gain, rotation, positions), dim)

        distance = positions[:, None] - key_positions
        hidden = distance >= sliding_window
        if causal:
            hidden |= distance < 0
        scores = (rotated_queries.unflatten(0, (len(keys), -1)) @ keys.mT[:, None]) * dim**-0.5
        attended = scores.masked_fill(hidden, -torch.inf).softmax(3) @ values[:, None]
        out.append(attended.permute(2, 0, 1, 3).flatten(1))
    return torch.cat(out).to(queries.dtype)
