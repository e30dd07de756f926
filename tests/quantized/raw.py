"""Random bytes in each format, and their meaning in float64, written from the formats' definitions."""

from typing import NamedTuple

import torch

from dsa_runtime.config import quantization as keys
from dsa_runtime.weights.formats import QUANTIZED
from tests.tensors import BF16, FP8

E2M1 = 0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6
KEYS = {
    "nvfp4": keys.MODELOPT_NVFP4,
    "mxfp4": keys.QUARK_MXFP4,
    "int4-32-asymmetric": keys.compressed_int4(32, symmetric=False),
    "int4-64": keys.compressed_int4(64, symmetric=True),
    "int4-128-asymmetric": keys.compressed_int4(128, symmetric=False),
    "w4afp8": keys.W4AFP8,
    "channel-fp8": keys.CHANNEL_FP8,
}


class Raw(NamedTuple):
    kind: str
    tensors: list  # as a checkpoint stores them

    def meaning(self):
        if self.kind == "plain":
            return self.tensors[0].double()
        values, scales, *others = self.tensors
        if self.kind == "channel-fp8":
            return values.double() * scales.double()
        codes = nibbles(values)
        columns = torch.arange(codes.shape[1])
        if self.kind == "nvfp4":
            return torch.tensor(E2M1).double()[codes] * scales.double()[:, columns // 16] * others[0].double()
        if self.kind == "mxfp4":
            # A GPU's powers of two are not exact.
            powers = torch.tensor([2.0**exponent for exponent in range(-127, 129)], dtype=torch.float64)
            return torch.tensor(E2M1).double()[codes] * powers[scales.long()[:, columns // 32]]
        groups = columns // group_of(self.kind)
        if self.kind == "w4afp8":
            return torch.where(codes < 8, codes, codes - 16) * scales.double()[:, groups]
        zero_points = nibbles(others[0].T).T[: len(codes), groups] if others else 8
        return (codes - zero_points) * scales.double()[:, groups]


def group_of(kind):
    return 128 if kind == "w4afp8" else int(kind.split("-")[1])


def nibbles(tensor):
    """Of each element of a row in turn, from its lowest bits up."""
    shifts = torch.arange(0, 8 * tensor.itemsize, 4)
    return ((tensor.long()[:, :, None] >> shifts) & 15).flatten(1)


def random_bits(rows, count, dtype):
    return torch.randint(256, (rows, count * dtype.itemsize), dtype=torch.uint8).view(dtype)


def random_raw(kind, rows, columns):
    """Every code is as likely, and the scales differ enough that a misplaced one shows."""

    def scales(group, deviation):
        return (torch.rand(rows, -(-columns // group)) + 0.25) / deviation * columns**-0.5

    if kind == "channel-fp8":
        return Raw(kind, [(torch.randn(rows, columns) * 64).to(FP8), scales(columns, 64)])
    if kind == "nvfp4":
        global_scale = (torch.rand(1, 1) + 0.25) / 200 * columns**-0.5
        by_group = (torch.rand(rows, columns // 16) * 100 + 10).to(FP8)
        return Raw(kind, [random_bits(rows, columns // 2, torch.uint8), by_group, global_scale])
    if kind == "mxfp4":
        exponents = (scales(32, 3).log2() + 127).round().to(torch.uint8)
        return Raw(kind, [random_bits(rows, columns // 2, torch.uint8), exponents])
    by_group = scales(group_of(kind), 5).to(BF16)
    if kind == "w4afp8":
        return Raw(kind, [random_bits(rows, columns // 2, torch.int8), by_group])
    tensors = [random_bits(rows, columns // 8, torch.int32), by_group]
    if kind.endswith("asymmetric"):
        tensors.append(random_bits(-(-rows // 8), by_group.shape[1], torch.int32))
    return Raw(kind, tensors)


def packed_stack(matrices, columns):
    """A stack, as the ops take it. Each matrix is a list of `Raw` parts, which lie one above the other."""
    weight_format = QUANTIZED[KEYS[matrices[0][0].kind]]

    def fields(raw):
        shape = len(raw.tensors[0]), columns
        layout = weight_format.on_device
        loaded = [torch.zeros(field.shape(shape), dtype=field.device_type or BF16) for field in layout]
        weight_format.load(loaded, raw.tensors)
        return loaded

    joined = [[torch.cat(field) for field in zip(*map(fields, parts), strict=True)] for parts in matrices]
    return weight_format.op_arguments([torch.stack(field) for field in zip(*joined, strict=True)])[0]


def packed_matrix(parts, columns):
    stack = packed_stack([parts], columns)
    return stack._make(field[0] if isinstance(field, torch.Tensor) else field for field in stack)
