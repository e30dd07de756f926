"""The weight formats. Each weight has its own, which its tensors reveal. docs/extending.md says how to add one."""

from collections.abc import Mapping

from dsa_runtime.config.shapes import Storage
from dsa_runtime.weights.formats.base import WeightFormat
from dsa_runtime.weights.formats.fp8 import BlockFp8
from dsa_runtime.weights.formats.unquantized import Unquantized

UNQUANTIZED: WeightFormat = Unquantized()
QUANTIZED: dict[str, WeightFormat] = {"fp8": BlockFp8()}
ADVICE = "Use a checkpoint in BF16, or in FP8 (e4m3) with 128 x 128 block scales."


def detect_format(name: str, file_types: Mapping[str, str]) -> WeightFormat:
    """A weight's format in a checkpoint whose tensors have these types. `Shards.require` checks that it is whole."""
    for candidate in QUANTIZED.values():
        if candidate.recognizes(name, file_types):
            return candidate
    return UNQUANTIZED


def declared_format(storage: Storage) -> WeightFormat:
    """The format that config.json names. Even so, some of the checkpoint's weights are unquantized."""
    return UNQUANTIZED if storage.quantization is None else QUANTIZED[storage.quantization.name]
