"""Reads a LoRA adapter as peft saves it, into an update for each matrix of the checkpoint that it changes."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dsa_runtime.config.schema import Count, check
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.parallel.layout import Cut
from dsa_runtime.weights.source import read_json

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
READ = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters", "peft_version"}
# These concern training, or which tensors were saved.
PAST = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout", "task_type"}
PAST |= {"base_model_name_or_path", "revision", "auto_mapping", "inference_mode", "eva_config", "runtime_config"}
PAST |= {"megatron_core", "megatron_config", "qalora_group_size", "ensure_weight_tying"}
# The values that are built. The other ways to initialize also change the base model's weights.
BUILT: dict[str, list[object]] = {"peft_type": ["LORA"], "bias": ["none"]}
BUILT["init_lora_weights"] = [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"]
STACKED_SINCE = 0, 19, 1  # earlier releases of peft transposed the factors of stacked experts


class Update(NamedTuple):
    """It adds scale * b @ a to a matrix."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    name: str  # in the adapter's file

    def share(self, cut: Cut | None) -> "Update":
        if cut is None:
            return self
        part = slice(cut.start, cut.start + cut.size)
        return self._replace(a=self.a[:, part]) if cut.axis else self._replace(b=self.b[part])


class _Options:
    def __init__(self, config: Mapping[str, Any]) -> None:
        for key, value in config.items():
            if value not in BUILT[key] if key in BUILT else value and key not in READ | PAST:
                raise DsaError(f"{CONFIG}: {key} is {value!r}, which is not supported. Use a plain LoRA adapter.")
        self.config = {"r": 8, "lora_alpha": 8} | {key: value for key, value in config.items() if value is not None}
        self.parameters = check("target_parameters", self.config.get("target_parameters", ()), tuple[str, ...])

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        """`target` is what peft matches the patterns against: a module, or one of its parameters."""
        if any(f".{target}.weight".endswith(f".{parameter}") for parameter in self.parameters):
            target += ".weight"
        rank = check("r", self._value("r", "rank_pattern", target), Count)
        if not (alpha := check("lora_alpha", self._value("lora_alpha", "alpha_pattern", target), float)):
            raise DsaError(f"lora_alpha is 0, so the update of {target} would have no effect.")
        return rank, alpha / (rank**0.5 if check("use_rslora", self.config.get("use_rslora", False), bool) else rank)

    def require_stacks(self, module: str) -> None:
        version = str(self.config.get("peft_version", "0"))
        if tuple(map(int, re.findall(r"\d+", version)[:3])) < STACKED_SINCE:
            raise DsaError(f"{module} holds stacked experts, which need an adapter that peft 0.19.1 or later saved.")

    def _value(self, key: str, patterns: str, target: str) -> object:
        for pattern, value in check(patterns, self.config.get(patterns, {}), dict).items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", target):
                    return value
            except re.error as error:
                raise DsaError(f"{CONFIG}: {pattern!r} in {patterns} is not a regular expression: {error}.") from error
        return self.config[key]


def _factors(folder: Path) -> dict[str, dict[str, Tensor]]:
    """By module, then by letter. They are mapped, and read only when they are used."""
    if not (path := folder / TENSORS).is_file():
        raise DsaError(f"{TENSORS} is missing, and no other format is loaded.")
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError) as error:
        raise DsaError(f"{TENSORS} is truncated or damaged ({error}). Save it again.") from error
    if not tensors:
        raise DsaError(f"{TENSORS} holds no tensors, so the adapter would have no effect.")
    found: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if not (parts := FACTOR.fullmatch(name)) or tensor.ndim != 2:
            remedy = " Save the adapter with save_embedding_layers=False." * bool(
                re.search("embed_tokens|lm_head", name)
            )
            raise DsaError(f"The tensor {name} is not a factor of a projection, and would have no effect.{remedy}")
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise DsaError(f"The tensor {name} is {tensor.dtype}. Save the adapter in float32, bfloat16 or float16.")
        found.setdefault(parts[1], {})[parts[2]] = tensor
    for module, own in found.items():
        for letter in {"A", "B"} - own.keys():
            raise DsaError(f"The tensor {module}.lora_{letter}.weight is missing.")
    return found


def _updates(module: str, a: Tensor, b: Tensor, options: _Options, s: Shapes) -> Iterator[tuple[str, Update]]:
    """transformers stacks a layer's routed experts, and peft then saves one pair of factors for a whole stack."""
    target, count, matrices = module, 1, [""]
    if (stack := module.removesuffix(".base_layer")).endswith(".experts"):
        options.require_stacks(module)
        is_down = (len(b), a.shape[1]) == (s.hidden, s.expert_width)
        target, count = f"{stack}.{'down' if is_down else 'gate_up'}_proj", s.experts
        matrices = ["down_proj"] if is_down else ["gate_proj", "up_proj"]
    rank, scale = options.rank_and_scale(target)
    if (len(a), b.shape[1]) != (count * rank, count * rank):
        wanted = f"{CONFIG} gives it rank {rank}" + f" for each of this model's {count} experts" * (count > 1)
        raise DsaError(f"{module} has factors of shapes {list(a.shape)} and {list(b.shape)}, but {wanted}.")
    if target == module:
        yield module.replace(".forget_gate.", ".") + ".weight", Update(a, b, scale, module)
        return
    for expert, own in enumerate(a.split(rank)):
        for matrix, part in zip(matrices, b[:, expert::count].tensor_split(len(matrices)), strict=True):
            yield f"{stack}.{expert}.{matrix}.weight", Update(own, part, scale, module)


def read_adapter(path: str | None, shapes: Shapes) -> dict[str, Update]:
    """By the checkpoint's names. Layers that the settings leave out are skipped, as they are in the checkpoint."""
    if path is None:
        return {}
    if not path or not (folder := Path(path).expanduser()).is_dir():
        raise DsaError(f"lora.path {path!r} is not a folder. Give the folder that holds {CONFIG}.")
    updates, place = dict[str, Update](), re.compile(rf"{re.escape(shapes.prefix)}\.layers\.(\d+)\.(self_attn|mlp)\.")
    with blame(f"The adapter {path}"):
        options = _Options(read_json(folder / CONFIG))
        for module, factors in _factors(folder).items():
            if not (layer := place.match(module)):
                raise DsaError(f"{module} is not a projection in a layer's attention or MLP. Leave it out.")
            if (
                shapes.layers <= (number := int(layer[1])) < shapes.mtp_layers.stop
                and number not in shapes.cached_layers
            ):
                continue
            for name, update in _updates(module, factors["A"], factors["B"], options, shapes):
                if (other := updates.setdefault(name, update)) is not update:
                    raise DsaError(f"{other.name} and {module} both change {name}. Leave one out.")
        if not updates:
            raise DsaError("It changes only layers that these settings leave out, so it would have no effect.")
        if not any(update.b.any() for update in updates.values()):
            raise DsaError("Every lora_B is zero, as before training, so it would have no effect.")
    return updates


def refuse_unfit(updates: Mapping[str, Update], tensors: Mapping[str, tuple[int, ...]]) -> None:
    """`tensors` are the whole model's shapes."""
    for name, (a, b, _, module) in updates.items():
        if len(shape := tensors.get(name, ())) != 2:
            raise DsaError(f"The adapter's {module} would have no effect, since the model has no such projection.")
        if (found := [len(b), a.shape[1]]) != list(shape):
            raise DsaError(
                f"The adapter's {module} is for a matrix of shape {found}, but {name} has {list(shape)}. "
                "Check that the adapter was made for this model."
            )
