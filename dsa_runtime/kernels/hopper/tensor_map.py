"""Tensor maps, which tell the TMA unit how to copy tiles of a matrix into shared memory."""

from functools import lru_cache
from typing import Any, NamedTuple, Self

from cuda.bindings import driver
from torch import Tensor

TILE_BYTES = 128  # of a row
ALIGNMENT = 16
PROMOTIONS = {
    128: driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
    256: driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
}


class TensorMap(NamedTuple):
    """A contiguous FP8 matrix, which a kernel copies in tiles of 128 columns, swizzled as wgmma reads them.

    A copy reorders each run of `8 * interleave` rows: row `interleave * g + i` lands in place `8 * i + g`. wgmma
    gives a thread the places that are 8 apart, so the thread gets adjacent rows. The rows must be whole runs.
    """

    address: int
    rows: int
    columns: int
    tile_rows: int
    interleave: int
    l2_bytes: int  # that L2 fetches from memory at a time

    @classmethod
    def of(cls, matrix: Tensor, tile_rows: int, interleave: int = 1, l2_bytes: int = 128) -> Self:
        """A stack of matrices counts as one."""
        columns = matrix.shape[-1]
        return cls(matrix.data_ptr(), matrix.numel() // columns, columns, tile_rows, interleave, l2_bytes)


def can_map(matrix: Tensor) -> bool:
    """Whether a `TensorMap` can describe an FP8 matrix."""
    return matrix.is_contiguous() and matrix.data_ptr() % ALIGNMENT == 0 and matrix.shape[-1] % TILE_BYTES == 0


@lru_cache(maxsize=4096)
def encode(matrix: TensorMap) -> tuple[Any, ...]:
    """The driver's status, and its form of the map. That holds only an address and sizes, so it never goes stale."""
    lanes = 8 if matrix.interleave > 1 else 1  # without interleaving, any number of rows will do
    run = lanes * matrix.interleave
    sizes = matrix.columns, lanes, matrix.interleave, matrix.rows // run
    row_strides = matrix.interleave, 1, run
    tile = TILE_BYTES, lanes, matrix.interleave, matrix.tile_rows // run
    result: tuple[Any, ...] = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(sizes),
        matrix.address,
        [driver.cuuint64_t(size) for size in sizes],
        [driver.cuuint64_t(stride * matrix.columns) for stride in row_strides],
        [driver.cuuint32_t(size) for size in tile],
        [driver.cuuint32_t(1) for _ in sizes],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        PROMOTIONS[matrix.l2_bytes],
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return result
