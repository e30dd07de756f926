"""Which format each weight is expected to have, where the tensors' types and shapes cannot be read."""

import re
from collections.abc import Set

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.weights.formats import QUANTIZED, UNQUANTIZED, declared_format, declared_formats
from dsa_runtime.weights.formats.base import WeightFormat

PROJECTIONS = "_proj.weight", "_mqa.weight", "wq_b.weight", "wk.weight"
ROUTED_EXPERT = re.compile(r"\.experts\.\d+\.")


class ExpectedFormats:
    """The formats that config.json declares, corrected by the names of a checkpoint's tensors if any are given."""

    def __init__(self, shapes: Shapes, tensor_names: Set[str]) -> None:
        self._storage = shapes.storage
        self._tensor_names = tensor_names
        self._mtp_prefix = shapes.mtp_prefix
        self._known: dict[str, WeightFormat] = {}

    def of(self, name: str) -> WeightFormat:
        """A layer's routed experts are all taken to be like the first."""
        name = ROUTED_EXPERT.sub(".experts.0.", name)
        if name not in self._known:
            self._known[name] = self._corrected(name, self._declared(name))
        return self._known[name]

    def _declared(self, name: str) -> WeightFormat:
        """Only the projections in the model's layers are quantized."""
        storage = self._storage
        if storage.quantization is None:
            return UNQUANTIZED
        if not name.startswith(f"{storage.prefix}.layers.") or not name.endswith(PROJECTIONS):
            return UNQUANTIZED
        if any(module in name for module in storage.unquantized_modules):
            return UNQUANTIZED
        if name.startswith(self._mtp_prefix) and not storage.quantization.covers_mtp:
            return UNQUANTIZED
        return declared_format(storage, name.removesuffix(".weight"))

    def _corrected(self, name: str, declared: WeightFormat) -> WeightFormat:
        """The likeliest format that has just the tensors which the checkpoint has for this weight."""
        if not self._tensor_names:
            return declared
        formats = declared, *declared_formats(self._storage), *QUANTIZED.values(), UNQUANTIZED
        possible = set().union(*map(_suffixes, formats))
        present = {suffix for suffix in possible if name + suffix in self._tensor_names}
        return next((each for each in formats if _suffixes(each) == present), declared)


def _suffixes(weight_format: WeightFormat) -> set[str]:
    return {tensor.suffix for tensor in weight_format.stored}
