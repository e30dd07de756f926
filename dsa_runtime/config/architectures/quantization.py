"""The `quantization_config` of a config.json."""

from dsa_runtime.config.architectures.reader import ConfigReader
from dsa_runtime.config.shapes import Quantization
from dsa_runtime.errors import DsaError

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8_DEFAULTS = {"fmt": "e4m3", "activation_scheme": "dynamic"}


def parse_quantization(config: ConfigReader) -> Quantization | None:
    """Refuses any that is not supported."""
    given = config.get("quantization_config", dict, None)
    if not given:
        return None
    given = FP8_DEFAULTS | given
    for key, supported in FP8.items():
        if given.get(key) != supported:
            raise DsaError(
                f"Unsupported quantization: quantization_config.{key} is {given.get(key)!r}, not {supported!r}. "
                "Use a checkpoint in BF16, or in FP8 with 128 x 128 block scales."
            )
    return Quantization("fp8", alignment=128)
