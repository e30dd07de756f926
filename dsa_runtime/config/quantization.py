"""Which weight formats a config.json declares, and for which modules. architectures/quantization.py parses that.

It sizes a model whose tensors cannot be read yet. When a checkpoint loads, each weight's tensors decide its format.
"""

import re
from dataclasses import dataclass

# The keys of the formats in weights/formats.
FP8 = "FP8"
COMPRESSED_BLOCK_FP8 = "FP8 by block"
CHANNEL_FP8 = "FP8 by channel"
MODELOPT_NVFP4 = "NVFP4 (ModelOpt)"
COMPRESSED_NVFP4 = "NVFP4"
QUARK_MXFP4 = "MXFP4 (Quark)"
COMPRESSED_MXFP4 = "MXFP4"
W4AFP8 = "INT4 (W4AFP8)"

INT4_GROUPS = 32, 64, 128
ALIGNMENT = 128  # every format's groups and padding divide it
ADVICE = (
    "These load: BF16; FP8 (e4m3) with a scale for each 128 x 128 block or each channel; NVFP4 from ModelOpt or "
    "compressed-tensors; MXFP4 from Quark or compressed-tensors; compressed-tensors' INT4 in groups of 32, 64 or 128; "
    "and W4AFP8."
)


def compressed_int4(group: int, symmetric: bool) -> str:
    return f"INT4 in groups of {group}" if symmetric else f"asymmetric INT4 in groups of {group}"


@dataclass(frozen=True)
class FormatRule:
    """The format of some modules."""

    format: str | None  # None leaves them unquantized
    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()  # each matches from the start of a module's name

    def matches(self, module: str) -> bool:
        return module in self.names or any(pattern.match(module) for pattern in self.patterns)


@dataclass(frozen=True)
class Quantization:
    """A `quantization_config`."""

    rules: tuple[FormatRule, ...]  # the first that matches a module decides
    covers_mtp: bool = True  # False where the tool leaves the MTP layer unquantized, whether or not it lists it

    def format_of(self, module: str) -> str | None:
        return next((rule.format for rule in self.rules if rule.matches(module)), None)

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(rule.format for rule in self.rules if rule.format is not None))

    def describe(self) -> str:
        return " and ".join(self.formats)
