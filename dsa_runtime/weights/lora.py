"""Reads a LoRA adapter as peft saves it, into an update for each matrix of the checkpoint that it changes."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dsa_runtime.config.schema import Count, check
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.parallel.layout import Cut
from dsa_runtime.weights.files import read_json

CONFIG = "adapter_config.json"
TENSORS = "adapter_model.safetensors"
FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
STACKED_SINCE = 0, 19, 1  # earlier releases of peft transposed the factors of stacked experts

USED_OPTIONS = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_parameters", "peft_version"}
# These concern training, or which tensors were saved.
IGNORED_OPTIONS = {
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
}
SUPPORTED_VALUES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    # The other ways to initialize also change the base model's weights.
    "init_lora_weights": [True, False, "gaussian", "eva", "orthogonal", "mica", "nora"],
}


class Update(NamedTuple):
    """An adapter's change to one matrix, to which it adds scale * b @ a."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float
    name: str  # in the adapter's file

    def share(self, cut: Cut | None) -> "Update":
        """The update of a rank's slice of the matrix."""
        if cut is None:
            return self
        part = slice(cut.start, cut.start + cut.size)
        return self._replace(b=self.b[part]) if cut.axis == 0 else self._replace(a=self.a[:, part])


class _Options:
    """A parsed adapter_config.json."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        for key, value in config.items():
            if not _is_supported(key, value):
                raise DsaError(f"{CONFIG}: {key} is {value!r}, which is not supported. Use a plain LoRA adapter.")
        self.config = {"r": 8, "lora_alpha": 8} | {key: value for key, value in config.items() if value is not None}
        self.parameters = check("target_parameters", self.config.get("target_parameters", ()), tuple[str, ...])

    def rank_and_scale(self, target: str) -> tuple[int, float]:
        """Those of a `target`, which is what peft matches the patterns against: a module, or one of its parameters."""
        if any(f".{target}.weight".endswith(f".{parameter}") for parameter in self.parameters):
            target += ".weight"
        rank = check("r", self._value("r", "rank_pattern", target), Count)
        alpha = check("lora_alpha", self._value("lora_alpha", "alpha_pattern", target), float)
        if alpha == 0:
            raise DsaError(f"lora_alpha is 0, so the update of {target} would have no effect.")
        if check("use_rslora", self.config.get("use_rslora", False), bool):
            return rank, alpha / rank**0.5
        return rank, alpha / rank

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


def _is_supported(option: str, value: object) -> bool:
    """An option that we do not know must be off."""
    if option in SUPPORTED_VALUES:
        return value in SUPPORTED_VALUES[option]
    return option in USED_OPTIONS or option in IGNORED_OPTIONS or not value


def _read_factors(folder: Path) -> dict[str, dict[str, Tensor]]:
    """The factors by module, then by letter. They are mapped, and read only when they are used."""
    path = folder / TENSORS
    if not path.is_file():
        raise DsaError(f"{TENSORS} is missing, and no other format is loaded.")
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError) as error:
        raise DsaError(f"{TENSORS} is truncated or damaged ({error}). Save it again.") from error
    if not tensors:
        raise DsaError(f"{TENSORS} holds no tensors, so the adapter would have no effect.")
    by_module: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        match = FACTOR.fullmatch(name)
        if match is None or tensor.ndim != 2:
            message = f"The tensor {name} is not a factor of a projection, and would have no effect."
            if "embed_tokens" in name or "lm_head" in name:
                message += " Save the adapter with save_embedding_layers=False."
            raise DsaError(message)
        if not tensor.is_floating_point() or tensor.itemsize < 2:
            raise DsaError(f"The tensor {name} is {tensor.dtype}. Save the adapter in float32, bfloat16 or float16.")
        module, letter = match.groups()
        by_module.setdefault(module, {})[letter] = tensor
    for module, factors in by_module.items():
        if missing := {"A", "B"} - factors.keys():
            raise DsaError(f"The tensor {module}.lora_{missing.pop()}.weight is missing.")
    return by_module


def _require_rank(module: str, a: Tensor, b: Tensor, rank: int, experts: int = 1) -> None:
    if len(a) == b.shape[1] == experts * rank:
        return
    wanted = f"{CONFIG} gives it rank {rank}"
    if experts > 1:
        wanted += f" for each of this model's {experts} experts"
    raise DsaError(f"{module} has factors of shapes {list(a.shape)} and {list(b.shape)}, but {wanted}.")


def _module_updates(module: str, a: Tensor, b: Tensor, options: _Options, shapes: Shapes) -> dict[str, Update]:
    """The updates that one pair of factors holds, by the checkpoint's names."""
    if module.removesuffix(".base_layer").endswith(".experts"):
        return _expert_updates(module, a, b, options, shapes)
    rank, scale = options.rank_and_scale(module)
    _require_rank(module, a, b, rank)
    name = module.replace(".forget_gate.", ".")  # a module of transformers' KDA that the checkpoint does not have
    return {f"{name}.weight": Update(a, b, scale, module)}


def _expert_updates(module: str, a: Tensor, b: Tensor, options: _Options, shapes: Shapes) -> dict[str, Update]:
    """transformers stacks a layer's routed experts, and peft then saves one pair of factors for a whole stack."""
    options.require_stacks(module)
    stack = module.removesuffix(".base_layer")
    experts = shapes.moe.experts
    is_down = (len(b), a.shape[1]) == (shapes.hidden, shapes.moe.expert_width)
    matrices = ["down_proj"] if is_down else ["gate_proj", "up_proj"]
    rank, scale = options.rank_and_scale(f"{stack}.down_proj" if is_down else f"{stack}.gate_up_proj")
    _require_rank(module, a, b, rank, experts)
    updates = {}
    for expert, expert_a in enumerate(a.split(rank)):
        expert_b = b[:, expert::experts]
        for matrix, part in zip(matrices, expert_b.tensor_split(len(matrices)), strict=True):
            updates[f"{stack}.{expert}.{matrix}.weight"] = Update(expert_a, part, scale, module)
    return updates


def read_adapter(path: str | None, shapes: Shapes) -> dict[str, Update]:
    """The updates by the checkpoint's names. Layers that the settings leave out are skipped, as they are there."""
    if path is None:
        return {}
    folder = Path(path).expanduser()
    if not path or not folder.is_dir():
        raise DsaError(f"lora.path {path!r} is not a folder. Give the folder that holds {CONFIG}.")
    in_layer = re.compile(rf"{re.escape(shapes.storage.prefix)}\.layers\.(\d+)\.(self_attn|mlp)\.")
    updates: dict[str, Update] = {}
    with blame(f"The adapter {path}"):
        options = _Options(read_json(folder / CONFIG))
        for module, factors in _read_factors(folder).items():
            layer = in_layer.match(module)
            if layer is None:
                raise DsaError(f"{module} is not a projection in a layer's attention or MLP. Leave it out.")
            if shapes.leaves_out(int(layer[1])):
                continue
            for name, update in _module_updates(module, factors["A"], factors["B"], options, shapes).items():
                if name in updates:
                    raise DsaError(f"{updates[name].name} and {module} both change {name}. Leave one out.")
                updates[name] = update
        if not updates:
            raise DsaError("It changes only layers that these settings leave out, so it would have no effect.")
        if not any(update.b.any() for update in updates.values()):
            raise DsaError("Every lora_B is zero, as before training, so it would have no effect.")
    return updates


def refuse_unfit(updates: Mapping[str, Update], tensors: Mapping[str, tuple[int, ...]]) -> None:
    """Raise unless every update fits one of `tensors`, which are the whole model's shapes."""
    for name, update in updates.items():
        shape = list(tensors.get(name, ()))
        if len(shape) != 2:
            raise DsaError(f"The adapter's {update.name} would have no effect, since the model has no such projection.")
        found = [len(update.b), update.a.shape[1]]
        if found != shape:
            raise DsaError(
                f"The adapter's {update.name} is for a matrix of shape {found}, but {name} has {shape}. "
                "Check that the adapter was made for this model."
            )
