"""The `quantization_config` of a config.json, as each quantization tool writes it."""

import fnmatch
import re
from collections.abc import Callable, Iterable

from dsa_runtime.config import quantization as keys
from dsa_runtime.config.architectures.reader import ConfigReader
from dsa_runtime.config.quantization import ADVICE, FormatRule, Quantization
from dsa_runtime.errors import DsaError

EVERY_MODULE = "*"
REGEX = "re:"  # before a pattern in a list of modules
BLOCK = [128, 128]
FUSED_TRANSFORMS = "weight_input", "weight_output"  # places at which a rotation is already part of the weights


def parse_quantization(config: ConfigReader) -> Quantization | None:
    """Refuses any that is not supported."""
    given = config.section("quantization_config")
    if not given.values:
        return None
    default_method = "modelopt" if "quant_algo" in given.values else None
    method = _one_of(given, "quant_method", *PARSERS, default=default_method)
    quantization = PARSERS[str(method)](given)
    return quantization if quantization.formats else None


def _one_of(config: ConfigReader, key: str, *supported: object, default: object = None) -> object:
    """A key's value, which must be among the supported ones."""
    value = config.values.get(key)
    if value is None:
        value = default
    if value not in supported:
        choices = " or ".join(map(repr, supported))
        raise DsaError(f"Unsupported quantization: {config.prefix}{key} is {value!r}, not {choices}. {ADVICE}")
    return value


def _rule(weight_format: str | None, modules: Iterable[str]) -> FormatRule:
    """For modules that are given by name, by a glob, or by a regular expression."""
    names = set()
    patterns = []
    for module in modules:
        if module.startswith(REGEX):
            patterns.append(_compile(module))
        elif any(wildcard in module for wildcard in "*?["):
            patterns.append(re.compile(fnmatch.translate(module)))
        else:
            names.add(module)
    return FormatRule(weight_format, frozenset(names), tuple(patterns))


def _compile(module: str) -> re.Pattern[str]:
    try:
        return re.compile(module.removeprefix(REGEX))
    except re.error as error:
        raise DsaError(f"config.json: {module!r} in quantization_config is no regular expression: {error}.") from error


def _excluded(config: ConfigReader, key: str) -> FormatRule:
    return _rule(None, config.get(key, tuple[str, ...], ()))


def _fp8(config: ConfigReader) -> Quantization:
    _one_of(config, "fmt", "e4m3", default="e4m3")
    _one_of(config, "activation_scheme", "dynamic", default="dynamic")
    _one_of(config, "weight_block_size", BLOCK)
    return Quantization((_rule(keys.FP8, [EVERY_MODULE]),))


def _w4afp8(config: ConfigReader) -> Quantization:
    _one_of(config, "group_size", 128, default=128)
    return Quantization((_rule(keys.W4AFP8, ["*.mlp.experts.*"]), _rule(keys.FP8, [EVERY_MODULE])))


def _modelopt(config: ConfigReader) -> Quantization:
    if "quantization" in config.values:  # the form of hf_quant_config.json
        config = config.section("quantization")
    if config.values.get("quant_algo") is None:  # it quantized only the KV cache
        return Quantization(rules=())
    _one_of(config, "quant_algo", "NVFP4", "W4A16_NVFP4")
    _one_of(config, "group_size", 16, default=16)
    rules = _excluded(config, "ignore"), _excluded(config, "exclude_modules")
    return Quantization((*rules, _rule(keys.MODELOPT_NVFP4, [EVERY_MODULE])), covers_mtp=False)


def _quark(config: ConfigReader) -> Quantization:
    overrides = config.section("layer_quant_config")
    rules = [_excluded(config, "exclude")]
    rules += [_rule(_quark_format(overrides.section(modules)), [modules]) for modules in overrides.values]
    rules.append(_rule(_quark_format(config.section("global_quant_config")), [EVERY_MODULE]))
    return Quantization(tuple(rules))


def _quark_format(scheme: ConfigReader) -> str | None:
    if isinstance(scheme.values.get("weight"), list):
        raise DsaError(f"Unsupported quantization: {scheme.prefix}weight has several stages. {ADVICE}")
    weight = scheme.section("weight")
    if not weight.values:
        return None
    if _one_of(weight, "dtype", "fp4", "fp8_e4m3") == "fp4":
        _one_of(weight, "qscheme", "per_group")
        _one_of(weight, "group_size", 32)
        _one_of(weight, "scale_format", "e8m0")
        return keys.QUARK_MXFP4
    if _one_of(weight, "qscheme", "per_block", "per_channel") == "per_channel":
        return keys.CHANNEL_FP8
    _one_of(weight, "block_size", BLOCK, default=BLOCK)
    return keys.COMPRESSED_BLOCK_FP8


def _compressed_tensors(config: ConfigReader) -> Quantization:
    """A group that names its modules wins over one for every `Linear`."""
    _one_of(config.section("sparsity_config"), "format", "dense", default="dense")
    _refuse_online_transforms(config.section("transform_config").section("config_groups"))
    groups = config.section("config_groups")
    by_name = []
    by_class = []
    for key in groups.values:
        group = groups.section(key)
        weight_format = _compressed_format(group.section("weights"))
        targets = group.get("targets", tuple[str, ...])
        by_name.append(_rule(weight_format, targets))
        if "Linear" in targets:
            by_class.append(_rule(weight_format, [EVERY_MODULE]))
    return Quantization((_excluded(config, "ignore"), *by_name, *by_class))


def _compressed_format(weights: ConfigReader) -> str | None:
    if not weights.values:
        return None
    if _one_of(weights, "type", "int", "float", default="int") == "int":
        _one_of(weights, "num_bits", 4)
        _one_of(weights, "strategy", "group", default="group")
        _one_of(weights, "group_size", *keys.INT4_GROUPS)
        _one_of(weights, "actorder", None, False, "weight", "static")  # the others reorder a row's groups
        return keys.compressed_int4(weights.get("group_size"), weights.get("symmetric", bool, True))
    _one_of(weights, "symmetric", True, default=True)
    if _one_of(weights, "num_bits", 4, 8) == 4:
        return keys.COMPRESSED_NVFP4 if _one_of(weights, "group_size", 16, 32) == 16 else keys.COMPRESSED_MXFP4
    if _one_of(weights, "strategy", "block", "channel") == "channel":
        return keys.CHANNEL_FP8
    _one_of(weights, "block_structure", BLOCK)
    return keys.COMPRESSED_BLOCK_FP8


def _refuse_online_transforms(groups: ConfigReader) -> None:
    """Such weights expect their activations to be rotated first, and would give nonsense without an error."""
    for key in groups.values:
        group = groups.section(key)
        for use in group.get("apply", tuple[dict, ...], ()):
            _one_of(ConfigReader(use, f"{group.prefix}apply."), "location", *FUSED_TRANSFORMS)


PARSERS: dict[str, Callable[[ConfigReader], Quantization]] = {
    "fp8": _fp8,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "quark": _quark,
    "compressed-tensors": _compressed_tensors,
    "w4afp8": _w4afp8,
}
