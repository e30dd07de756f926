"""Byte layouts of the caches. They are DeepGEMM's and FlashMLA's, so the ops also run on those engines' caches."""

import torch
from torch import Tensor

from dsa_runtime.memory.paging import PAGE, cdiv

GROUP = 128  # values that share an FP8 scale; also the side of a weight block
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-4  # keeps the scale of an all-zero group positive


def column_strides(rows: int) -> tuple[int, int]:
    """The strides of an operand's scales [rows, groups] in DeepGEMM: by column, each padded to 16 bytes."""
    return 1, 4 * cdiv(rows, 4)


def lie_by_column(scales: Tensor | None) -> bool:
    """Whether an operand's scales have the `column_strides`, and are not contiguous as well."""
    return scales is not None and not scales.is_contiguous() and scales.stride() == column_strides(scales.shape[0])


def latent_page(latent: int, rope: int, dtype: torch.dtype) -> tuple[tuple[int, ...], torch.dtype]:
    """Shape and storage type of a page of the latent cache."""
    if dtype == FP8:
        return (PAGE, latent + 4 * cdiv(latent, GROUP) + 2 * rope), torch.uint8
    return (PAGE, latent + rope), dtype


def latent_parts(cache: Tensor, rope: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """Views by slot: latent values, their scales if quantized, and rotated values.

    An FP8 slot holds its e4m3 values, a float32 scale for each 128 of them, then the rotated values in BF16. That
    cache has the type uint8. The plain FP8 cache of other engines has the type e4m3, and no scales.
    """
    slots = cache.view(-1, cache.shape[-1])
    if cache.dtype != torch.uint8:
        latents, rotated = slots.split([slots.shape[1] - rope, rope], dim=1)
        return latents, None, rotated
    scaled = slots.shape[1] - 2 * rope
    latent = scaled - 4 * cdiv(scaled, GROUP + 4)
    return (
        slots[:, :latent].view(FP8),
        slots[:, latent:scaled].view(torch.float32),
        slots[:, scaled:].view(torch.bfloat16),
    )


def index_page(dim: int, dtype: torch.dtype, count: int = PAGE) -> tuple[tuple[int, ...], torch.dtype]:
    """Shape and storage type of a page of the index cache, which has fewer keys if they are pooled."""
    if dtype == FP8:
        return (count * (dim + 4),), torch.uint8
    return (count * dim,), dtype


def index_parts(cache: Tensor, count: int = PAGE) -> tuple[Tensor, Tensor | None]:
    """Views by page: keys [pages, count, dim], and their scales [pages, count] if quantized.

    An FP8 page holds its keys, then their float32 scales.
    """
    if cache.dtype != torch.uint8:
        return cache.unflatten(1, (count, -1)), None
    keys = cache[:, : -4 * count]
    scales = cache[:, -4 * count :]
    return keys.view(FP8).unflatten(1, (count, -1)), scales.view(torch.float32)


def index_dtype(cache: Tensor) -> torch.dtype:
    """The type of an index cache's keys, and so of the queries that meet them."""
    return FP8 if cache.dtype == torch.uint8 else cache.dtype
