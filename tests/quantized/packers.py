"""Each format's tensors for one matrix, and what they mean.

compressed-tensors packs and decodes them. The formats that it does not write differ from its own only in their names,
a reciprocal or the codes' offset.
"""

from functools import partial

import torch
import torch.nn.functional as F
from compressed_tensors.compressors.base import BaseCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


def preset(name):
    return preset_name_to_scheme(name, ["Linear"])


def int4_scheme(group, symmetric):
    weights = QuantizationArgs(num_bits=4, type="int", strategy="group", group_size=group, symmetric=symmetric)
    return QuantizationScheme(targets=["Linear"], weights=weights)


def _extremes(weight, args):
    """The least and the greatest of the values under each scale."""
    if args.strategy == "block":
        padded = F.pad(weight, (0, -weight.shape[1] % 128, 0, -len(weight) % 128))
        blocks = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        return blocks.amin((1, 3)), blocks.amax((1, 3))
    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    return groups.amin(2), groups.amax(2)


def _compress_fp4(format_name, scheme, weight):
    state = {"weight": weight}
    global_scale = None
    if format_name.startswith("nvfp4"):
        global_scale = generate_gparam(weight.min(), weight.max())
        state["weight_global_scale"] = global_scale
    state["weight_scale"], _ = calculate_qparams(*_extremes(weight, scheme.weights), scheme.weights, global_scale)
    tensors = BaseCompressor.get_value_from_registry(format_name).compress(state, scheme)

    # Its `decompress` would round to BF16.
    codes = unpack_fp4_from_uint8(tensors["weight_packed"], *weight.shape).float()
    scale = decompress_mx_scale(tensors["weight_scale"]) if global_scale is None else tensors["weight_scale"]
    return tensors, dequantize(codes, scale.float(), args=scheme.weights, global_scale=global_scale, dtype=codes.dtype)


def _compress(format_name, scheme, weight):
    scale, zero_point = calculate_qparams(*_extremes(weight, scheme.weights), scheme.weights)
    state = {"weight": weight, "weight_scale": scale.bfloat16().float(), "weight_zero_point": zero_point}
    compressor = BaseCompressor.get_value_from_registry(format_name)
    tensors = compressor.compress(state, scheme)
    decoded = compressor.decompress(tensors, scheme)["weight"]
    return tensors | {"weight_scale": scale.bfloat16()}, decoded


nvfp4 = partial(_compress_fp4, "nvfp4-pack-quantized", preset("NVFP4"))
mxfp4 = partial(_compress_fp4, "mxfp4-pack-quantized", preset("MXFP4"))
block_fp8 = partial(_compress, "float-quantized", preset("FP8_BLOCK"))
channel_fp8 = partial(_compress, "float-quantized", preset("FP8_DYNAMIC"))


def int4(group, symmetric=True):
    return partial(_compress, "pack-quantized", int4_scheme(group, symmetric))


def modelopt_nvfp4(weight):
    tensors, decoded = nvfp4(weight)
    stored = {
        "weight": tensors["weight_packed"],
        "weight_scale": tensors["weight_scale"],
        "weight_scale_2": 1 / tensors["weight_global_scale"].reshape(()),
        "input_scale": torch.tensor(0.37),
    }
    return stored, decoded


def quark_mxfp4(weight):
    tensors, decoded = mxfp4(weight)
    return {"weight": tensors["weight_packed"], "weight_scale": tensors["weight_scale"]}, decoded


def quark_channel_fp8(weight):
    tensors, decoded = channel_fp8(weight)
    return tensors | {"weight_scale": tensors["weight_scale"].flatten()}, decoded


def deepseek_fp8(weight):
    tensors, decoded = block_fp8(weight)
    return {"weight": tensors["weight"], "weight_scale_inv": tensors["weight_scale"].float()}, decoded


def w4afp8(weight):
    tensors, decoded = int4(128)(weight)
    signed = unpack_from_int32(tensors["weight_packed"], 4, weight.shape).to(torch.int8)
    packed = (signed[:, 1::2] << 4) | (signed[:, 0::2] & 15)
    return {"weight": packed, "weight_scale_inv": tensors["weight_scale"]}, decoded
