"""Which packed weights `unpack.cuh` can expand, and its constants for them."""

import torch
from torch import Tensor

from dsa_runtime.kernels.packed_weights import INT4, MXFP4, NVFP4, PackedExperts, PackedWeight, group_size

ENCODINGS = NVFP4, MXFP4, INT4  # in the order of the header's enum
SPAN = 256  # columns that the kernels take at a time


def constants(weight: PackedWeight) -> dict[str, int]:
    return {
        "ENCODING": ENCODINGS.index(weight.encoding),
        "SCALE_GROUP": group_size(weight),
        "ZERO_POINTS": weight.zero_points is not None,
    }


def can_unpack(x: Tensor, stacks: PackedExperts) -> bool:
    """Whether both stacks have one 4-bit format, and rows of whole spans."""
    if stacks.gate_up_encoding not in ENCODINGS or stacks.down_encoding not in ENCODINGS:
        return False
    whole_spans = x.shape[1] % SPAN == 0 and stacks.width % SPAN == 0
    return x.dtype == torch.bfloat16 and whole_spans and constants(stacks.gate_up) == constants(stacks.down)


def scale_fields(weight: PackedWeight) -> tuple[Tensor | None, ...]:
    """What the kernels take after a weight's codes."""
    return weight.scales, weight.zero_points, weight.row_scales
