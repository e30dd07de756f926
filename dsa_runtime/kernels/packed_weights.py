"""Quantized weights that multiply unquantized activations, as the ops and their kernels take them.

docs/quantization.md describes the layout, and ops/packing.py writes and reads it.
"""

from typing import NamedTuple

from torch import Tensor

# The encodings. They are strings because an op's schema has no enums.
NVFP4 = "nvfp4"
MXFP4 = "mxfp4"
INT4 = "int4"
FP8 = "fp8"
PLAIN = "plain"  # the model's dtype, for experts of which only gate and up, or only down, are quantized

STRIP = 128  # columns whose codes are reordered together; a row is padded to a multiple of it
MAX_GROUP = 64  # a larger group's scale is repeated, since a row's asynchronous copy takes at least four bytes
SYMMETRIC_ZERO_POINT = 8
GLOBAL_SCALE_ROWS = 8  # NVFP4's scale for a whole matrix is repeated for every so many rows, so matrices can be joined

# An e2m1 code's three magnitude bits, put at bits 8 to 6 of a BF16, are its value times 2^-126.
CODE_EXPONENT = -126
# An NVFP4 scale is kept as bits 11 to 4 of the BF16 that is 2^118 times it. The bits above them are always these.
NVFP4_SCALE_EXPONENT = 118
NVFP4_SCALE_HIGH_BITS = 0x7000


class PackedWeight(NamedTuple):
    """A matrix [outputs, inputs], or a stack of them. Its value is (code - zero point) * scale * row scale."""

    values: Tensor  # int32 words of codes [outputs, words]; if PLAIN, [outputs, inputs]
    scales: Tensor | None  # [outputs, groups]: bytes for NVFP4 and MXFP4, the model's dtype for INT4
    zero_points: Tensor | None  # integers [outputs, groups], for INT4 that is not symmetric
    row_scales: Tensor | None  # float32: [outputs, 1] for FP8, [outputs / GLOBAL_SCALE_ROWS, 1] for NVFP4
    encoding: str


class PackedExperts(NamedTuple):
    """The fields of two stacks, each a `PackedWeight`. They stand flat, because an op's parts cannot nest.

    An unquantized shared expert of the same shapes may stand beside the stacks, and then counts as the expert after
    their last. Each row's last choice is then that one or none, as in what `route` returns, and no other choice is.
    """

    gate_up_values: Tensor
    gate_up_scales: Tensor | None
    gate_up_zero_points: Tensor | None
    gate_up_row_scales: Tensor | None
    gate_up_encoding: str
    down_values: Tensor
    down_scales: Tensor | None
    down_zero_points: Tensor | None
    down_row_scales: Tensor | None
    down_encoding: str
    shared_gate_up: Tensor | None = None
    shared_down: Tensor | None = None

    @property
    def has_shared(self) -> bool:
        return self.shared_down is not None

    @property
    def experts(self) -> int:
        """Those that a row can choose."""
        return len(self.down_values) + int(self.has_shared)

    @property
    def width(self) -> int:
        return self.gate_up_values.shape[1] // 2

    @property
    def gate_up(self) -> PackedWeight:
        """[experts, 2 * width, hidden]"""
        return PackedWeight(*self[:5])

    @property
    def down(self) -> PackedWeight:
        """[experts, hidden, width]"""
        return PackedWeight(*self[5:10])


def codes_per_word(encoding: str) -> int:
    return 4 if encoding == FP8 else 8


def rows_per_scale(encoding: str) -> int:
    """The rows that one of `row_scales` stands for."""
    return GLOBAL_SCALE_ROWS if encoding == NVFP4 else 1


def group_size(weight: PackedWeight) -> int:
    """The columns that one of `scales` stands for."""
    if weight.scales is None:
        return STRIP
    return weight.values.shape[-1] * codes_per_word(weight.encoding) // weight.scales.shape[-1]
