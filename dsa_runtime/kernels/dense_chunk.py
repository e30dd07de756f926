"""Attention for a batch that may have a dense chunk.

That chunk's rows are not absorbed. Instead its request's latents are *expanded*: multiplied by `kv_b_proj` into a key
and a value for each head. A row and a key then take half the arithmetic, and 128 rows share each load. That outweighs
going through the keys that a row has not selected, as long as the context is short.
"""

import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels import head_tiles
from dsa_runtime.kernels.arguments import DenseChunk, Rope, SelectedKeys, Unions
from dsa_runtime.kernels.attend import LATENT, LOG2_E, ROPE
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import attend_dense as hopper
from dsa_runtime.kernels.launch import begin, launch, multiprocessors
from dsa_runtime.kernels.tiles import GROUP, PAGE
from dsa_runtime.kernels.unions import attend_unions
from dsa_runtime.memory.layout import latent_parts

GATHERED_KEYS = 8  # by one program


@triton.jit
def _gather_kernel(
    latents: tl.tensor, scales: tl.tensor, rotated: tl.tensor, extent: tl.tensor, pages: tl.tensor, out: tl.tensor,
    out_rotated: tl.tensor, LATENT_STRIDE: tl.constexpr, ROPE_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Copy some of the chunk's keys out of the cache, in BF16. Zeros fill the rest of its last page.

    A value that is not finite would spoil every row, even under a weight of zero. So it becomes zero, and its key's
    rotated part NaN, which reaches only the rows that select it.
    """
    begin(PDL)
    first = tl.program_id(0) * BLOCK
    keys = tl.load(extent + 2)
    if first >= tl.cdiv(keys, PAGE) * PAGE:
        return
    key = first + tl.arange(0, BLOCK)[:, None]
    slot = tl.load(pages + first // PAGE).to(tl.int64) * PAGE + key % PAGE
    group = tl.arange(0, LATENT // GROUP)[None, :]
    column = tl.arange(0, LATENT)[None, :]
    rope_column = tl.arange(0, ROPE)[None, :]
    latent = tl.load(latents + slot * LATENT_STRIDE + column, key < keys, 0.0).to(tl.float32)
    rotated_key = tl.load(rotated + slot * ROPE_STRIDE + rope_column, key < keys, 0.0).to(tl.float32)
    if scales is not None:
        scale = tl.load(scales + slot * (LATENT_STRIDE // 4) + group, key < keys, 0.0)
        groups = tl.reshape(latent, (BLOCK, LATENT // GROUP, GROUP))
        latent = tl.reshape(groups * scale[:, :, None], (BLOCK, LATENT))
    is_finite = tl.abs(latent) < float("inf")
    is_whole = tl.min(is_finite.to(tl.int32), 1, keep_dims=True) != 0
    tl.store(out + key * LATENT + column, tl.where(is_finite, latent, 0.0))
    tl.store(out_rotated + key * OUT_STRIDE + rope_column, tl.where(is_whole, rotated_key, float("nan")))


@triton.jit
def _expand_kernel(
    latents: tl.tensor, up: tl.tensor, out: tl.tensor, extent: tl.tensor, N: tl.constexpr, OUT_STRIDE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_N: tl.constexpr, STEP: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """latents @ up.T. The programs take the tiles in turn, since only the device knows how many there are."""
    begin(PDL)
    N_TILES: tl.constexpr = N // BLOCK_N
    tiles = tl.cdiv(tl.load(extent + 2), BLOCK_KEYS) * N_TILES
    column = tl.arange(0, STEP)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        key = tile // N_TILES * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        n = tile % N_TILES * BLOCK_N + tl.arange(0, BLOCK_N)
        total = tl.zeros((BLOCK_KEYS, BLOCK_N), tl.float32)
        for start in range(0, LATENT, STEP):
            latent = tl.load(latents + key[:, None] * LATENT + start + column)
            weight = tl.load(up + n[:, None] * LATENT + start + column)
            total = tl.dot(latent, tl.trans(weight), total)
        tl.store(out + key[:, None] * OUT_STRIDE + n[None, :], total)


def expand(cache: Tensor, up: Tensor, chunk: DenseChunk) -> Tensor:
    """For each of the chunk's keys: every head's key and value, and then the rotated part that the heads share."""
    outputs = up.shape[0] * up.shape[1]
    expanded = up.new_empty(hopper.MOST_KEYS, outputs + ROPE.value)
    gathered = up.new_empty(hopper.MOST_KEYS, LATENT.value)
    latents, scales, rotated = latent_parts(cache, ROPE.value)
    launch(
        _gather_kernel, (hopper.MOST_KEYS // GATHERED_KEYS,), latents, scales, rotated, chunk.extent, chunk.pages,
        gathered, expanded[:, outputs:], LATENT_STRIDE=latents.stride(0), ROPE_STRIDE=rotated.stride(0),
        OUT_STRIDE=expanded.stride(0), BLOCK=GATHERED_KEYS,
    )  # fmt: skip
    launch(
        _expand_kernel, (multiprocessors(cache.device),), gathered, up, expanded, chunk.extent, N=outputs,
        OUT_STRIDE=expanded.stride(0), BLOCK_KEYS=128, BLOCK_N=256, STEP=64, num_warps=8, num_stages=4,
    )  # fmt: skip
    return expanded


def attend_with_dense_chunk(
    queries: Tensor,
    up: Tensor,
    angles: Rope,
    selected: SelectedKeys,
    unions: Unions,
    chunk: DenseChunk,
    scale: float,
    interleaved: bool,
    *,
    backend: Backend,
) -> tuple[Tensor, Tensor]:
    """The other rows go first. Their kernels write meaningless values to the chunk's rows near its ends."""
    absorbed, rotated = head_tiles.absorb(queries, up[:, : hopper.NOPE], angles, interleaved, chunk.extent)
    latents = attend_unions(absorbed, rotated, *selected, unions, scale, backend=backend)
    values, scales = head_tiles.per_head_fp8(latents, up[:, hopper.NOPE :].mT, chunk.extent)
    if backend is Backend.HOPPER:
        expanded = expand(selected.cache, up, chunk)
        hopper.attend(queries, rotated, expanded, chunk, scale * LOG2_E, values, scales)
    return values, scales
