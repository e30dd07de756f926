"""The weight formats. Each weight has its own, which its tensors reveal. docs/extending.md says how to add one."""

from collections.abc import Mapping, Sequence

from dsa_runtime.config import quantization as keys
from dsa_runtime.config.shapes import Storage
from dsa_runtime.errors import DsaError
from dsa_runtime.weights.formats.base import Shape, WeightFormat
from dsa_runtime.weights.formats.fp4 import CompressedNvfp4, ModelOptNvfp4, Mxfp4
from dsa_runtime.weights.formats.fp8 import BlockFp8, ChannelFp8
from dsa_runtime.weights.formats.int4 import CompressedInt4, W4afp8
from dsa_runtime.weights.formats.unquantized import Unquantized

UNQUANTIZED: WeightFormat = Unquantized()
QUANTIZED: dict[str, WeightFormat] = {
    keys.FP8: BlockFp8(scale_suffix="_scale_inv"),
    keys.COMPRESSED_BLOCK_FP8: BlockFp8(scale_suffix="_scale"),
    keys.CHANNEL_FP8: ChannelFp8(),
    keys.MODELOPT_NVFP4: ModelOptNvfp4(),
    keys.COMPRESSED_NVFP4: CompressedNvfp4(),
    keys.QUARK_MXFP4: Mxfp4(values_suffix=""),
    keys.COMPRESSED_MXFP4: Mxfp4(values_suffix="_packed"),
    keys.W4AFP8: W4afp8(),
    **{
        keys.compressed_int4(group, symmetric): CompressedInt4(group, symmetric)
        for group in keys.INT4_GROUPS
        for symmetric in (True, False)
    },
}


def detect_format(
    name: str, file_types: Mapping[str, str], file_shapes: Mapping[str, Shape], declared: Sequence[WeightFormat]
) -> WeightFormat:
    """A weight's format in a checkpoint whose tensors have these types and shapes.

    If the tensors fit none, it is the likeliest one, so that `Shards.require` can say what is wrong with them.
    """
    candidates = [each for each in QUANTIZED.values() if each.recognizes(name, file_types)]
    if not candidates:
        return UNQUANTIZED
    if _has_int4(candidates) and not _has_int4(declared):
        raise DsaError(
            f"{name} is stored as INT4, but config.json declares no INT4. "
            "Its quantization_config must give the group size and the symmetry."
        )
    # Otherwise a scale that was cut in half, or lost zero points, would pass for another kind of INT4.
    candidates = [each for each in candidates if each in declared or not isinstance(each, CompressedInt4)]

    def well_typed(candidate: WeightFormat) -> int:
        return sum(file_types.get(name + tensor.suffix) in tensor.file_types for tensor in candidate.stored)

    complete = [each for each in candidates if well_typed(each) == len(each.stored)]
    if fitting := [each for each in complete if _shapes_agree(each, name, file_shapes)]:
        return max(fitting, key=well_typed)
    return max(candidates, key=lambda each: (each in declared, well_typed(each)))


def _has_int4(formats: Sequence[WeightFormat]) -> bool:
    return any(isinstance(each, CompressedInt4) for each in formats)


def _shapes_agree(weight_format: WeightFormat, name: str, file_shapes: Mapping[str, Shape]) -> bool:
    """Whether a weight's scales have the shapes that its values imply."""
    values, *scales = weight_format.stored
    found = file_shapes[name + values.suffix]
    if len(found) != 2:
        return False
    shape = found[0], found[1] * values.span(1)
    return all(scale.accepts(file_shapes[name + scale.suffix], shape) for scale in scales)


def declared_format(storage: Storage, module: str) -> WeightFormat:
    """The format that config.json gives a module. The checkpoint's tensors may say otherwise."""
    key = None if storage.quantization is None else storage.quantization.format_of(module)
    return UNQUANTIZED if key is None else QUANTIZED[key]


def declared_formats(storage: Storage) -> list[WeightFormat]:
    """Every quantized format that config.json names."""
    return [] if storage.quantization is None else [QUANTIZED[key] for key in storage.quantization.formats]
