"""Gives the tensors that transformers saves under `save_original_format=False` the names of published checkpoints.

transformers stacks a layer's routed experts, joins KDA's three convolutions, and has other names for a few weights.
"""

import re
from typing import NamedTuple

from dsa_runtime.errors import DsaError
from dsa_runtime.weights.formats.base import Shape

RENAMED = {".forget_gate.": ".", ".attn_hc.": ".hc_attn_", ".ffn_hc.": ".hc_ffn_"}
STACKED_EXPERTS = re.compile(r"(?P<experts>.*\.mlp\.experts)\.(?P<stack>gate_up_proj|down_proj)(?P<suffix>_scale_inv)?")
STACKED_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
JOINED_CONVOLUTIONS = ".self_attn.conv1d.weight"
MAX_EXPERTS = 4096  # in a stack


class Part(NamedTuple):
    """A tensor of a published checkpoint, and its place within a saved tensor."""

    name: str
    shape: Shape
    expert: int | None = None  # its index in a stack
    first_row: int = 0


def published_parts(name: str, shape: Shape) -> list[Part]:
    """What a saved tensor holds. For a published checkpoint's tensor, that is the tensor itself."""
    if stacked := STACKED_EXPERTS.fullmatch(name):
        return _experts(stacked, shape)
    if name.endswith(JOINED_CONVOLUTIONS):
        attention = name.removesuffix(".conv1d.weight")
        return _split_rows(name, shape, [f"{attention}.{part}_conv1d.weight" for part in ("q", "k", "v")])
    for saved, published in RENAMED.items():
        name = name.replace(saved, published)
    return [Part(name, shape)]


def _experts(stacked: re.Match[str], shape: Shape) -> list[Part]:
    name = stacked.string
    if len(shape) != 3 or shape[0] > MAX_EXPERTS:
        raise DsaError(f"The tensor {name} has shape {list(shape)}, and is no stack of up to {MAX_EXPERTS} experts.")
    suffix = stacked["suffix"] or ""
    matrices = STACKED_MATRICES[stacked["stack"]]
    parts = []
    for expert in range(shape[0]):
        names = [f"{stacked['experts']}.{expert}.{matrix}.weight{suffix}" for matrix in matrices]
        parts += [part._replace(expert=expert) for part in _split_rows(name, shape[1:], names)]
    return parts


def _split_rows(name: str, shape: Shape, part_names: list[str]) -> list[Part]:
    if not shape or shape[0] % len(part_names):
        raise DsaError(f"The rows of the tensor {name} do not divide into its {len(part_names)} equal parts.")
    rows = shape[0] // len(part_names)
    return [Part(part, (rows, *shape[1:]), first_row=index * rows) for index, part in enumerate(part_names)]
