"""Which rank holds what. It is arithmetic alone, which `plan` shares."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from dsa_runtime.config.dspark import DrafterShapes
from dsa_runtime.config.layers import DenseMlpSpec, LayerSpec, MlpSpec, MoeSpec
from dsa_runtime.config.settings import ParallelSettings
from dsa_runtime.config.shapes import MtpShapes, Shapes
from dsa_runtime.errors import DsaError
from dsa_runtime.memory.paging import cdiv


class Cut(NamedTuple):
    """A rank's slice of a weight along one axis. It may reach past the end, where it holds zeros."""

    axis: int
    start: int
    size: int
    whole: int


@dataclass(frozen=True)
class Layout:
    """How the ranks share a model, and which one this is.

    Neighbouring ranks form a tensor-parallel group, since those exchange the most.
    """

    tp: int = 1
    cp: int = 1
    dp: int = 1  # groups that each attend for their own requests
    layer_split: bool = False
    whole_experts: bool = False  # a rank holds some experts whole, and not a slice of each
    alone: bool = False  # only rank 0 runs, and skips its collectives
    rank: int = 0

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.cp

    @property
    def group(self) -> int:
        """This rank's data-parallel group."""
        return self.rank // (self.tp * self.cp)

    def group_ranks(self, group: int) -> range:
        """The ranks of a data-parallel group."""
        size = self.tp * self.cp
        return range(group * size, (group + 1) * size)

    @property
    def tensor_ranks(self) -> range:
        """The ranks of this rank's tensor-parallel group."""
        first = self.rank - self.rank % self.tp
        return range(first, first + self.tp)

    @property
    def counterparts(self) -> range:
        """This rank's place in every tensor-parallel group. Those ranks exchange rows, under either `cp` or `dp`."""
        return range(self.rank % self.tp, self.ranks, self.tp)

    def cut(self, axis: int, whole: int, ranks: int) -> Cut:
        """This rank's slice, where so many neighbouring ranks split an axis evenly."""
        size = cdiv(whole, ranks)
        return Cut(axis, self.rank % ranks * size, size, whole)

    def share(self, shapes: Shapes) -> Shapes:
        """What this rank computes. It has the whole of the indexers, the routers and MLA's down projections."""
        return replace(
            shapes,
            vocab=cdiv(shapes.vocab, self.tp),
            stored_layers=tuple(self._layer_share(layer) for layer in shapes.stored_layers),
            mtp=self._mtp_share(shapes.mtp),
            drafter=None if shapes.drafter is None else self._drafter_share(shapes.drafter),
        )

    def describe(self) -> str:
        parts = []
        if self.dp > 1:
            parts.append(f"dp {self.dp}")
        if self.tp > 1:
            parts.append(f"tp {self.tp}")
        if self.cp > 1:
            parts.append(f"cp {self.cp}")
        if self.layer_split:
            parts.append("layer split")
        parts.append("experts whole" if self.whole_experts else "experts by width")
        count = f"rank 0 of {self.ranks} alone, collectives skipped" if self.alone else self.ranks
        return f"{count} ({', '.join(parts)})"

    def _layer_share(self, layer: LayerSpec) -> LayerSpec:
        attention = replace(layer.attention, heads=layer.attention.heads // self.tp)
        return replace(layer, attention=attention, mlp=self._mlp_share(layer.mlp))

    def _mlp_share(self, mlp: MlpSpec) -> MlpSpec:
        if isinstance(mlp, DenseMlpSpec):
            return replace(mlp, width=mlp.width // self.tp)
        mlp = replace(mlp, shared_width=mlp.shared_width // self.ranks)
        if not self.whole_experts:
            return replace(mlp, expert_width=mlp.expert_width // self.ranks)
        count = mlp.experts // self.ranks
        return replace(mlp, held_experts=range(self.rank * count, (self.rank + 1) * count))

    def _mtp_share(self, mtp: MtpShapes) -> MtpShapes:
        whole = len(mtp.projection_columns)
        place = self.rank % self.tp
        columns = range(place * whole // self.tp, (place + 1) * whole // self.tp)
        return replace(mtp, layer=self._layer_share(mtp.layer), projection_columns=columns)

    def _drafter_share(self, drafter: DrafterShapes) -> DrafterShapes:
        return replace(
            drafter,
            heads=drafter.heads // self.tp,
            key_heads=cdiv(drafter.key_heads, self.tp),
            width=drafter.width // self.tp,
        )


def resolve_layout(settings: ParallelSettings, shapes: Shapes, rank: int = 0) -> Layout:
    """The layout that the settings ask for. One that does not divide the model is refused."""
    if settings.cp > 1 and shapes.has_state:
        raise DsaError("parallel.cp deals out a request's rows, which recurrent layers need in order. Use parallel.tp.")
    if shapes.drafter is not None:
        _require_divided_drafter(settings.tp, shapes.drafter)
    layout = Layout(
        tp=settings.tp,
        cp=settings.cp,
        dp=settings.dp,
        layer_split=settings.layer_split,
        whole_experts=_keeps_experts_whole(settings, shapes),
        alone=settings.alone,
        rank=rank,
    )
    _require_divided_model(layout, shapes)
    if layout.layer_split and layout.cp > shapes.layers:
        raise DsaError(
            f"parallel.layer_split cannot share {shapes.layers} layers among parallel.cp={layout.cp}. Lower it."
        )
    return layout


def _runs(shapes: Shapes, kind: type[MlpSpec]) -> bool:
    return any(isinstance(layer.mlp, kind) for layer in shapes.running_layers)


def _keeps_experts_whole(settings: ParallelSettings, shapes: Shapes) -> bool:
    ranks = settings.ranks
    if ranks == 1 or not _runs(shapes, MoeSpec):
        return False
    if settings.experts != "auto":
        return settings.experts == "whole"
    # By width every rank has the same work, but a slice that is not aligned is dequantized, and takes more memory.
    slices_are_aligned = shapes.moe.expert_width % (ranks * shapes.storage.alignment) == 0
    return not slices_are_aligned and shapes.moe.experts % ranks == 0


def _require_divided_model(layout: Layout, shapes: Shapes) -> None:
    by_tp = f"parallel.tp={layout.tp}"
    _require_divides(by_tp, layout.tp, shapes.mla.heads, "attention heads")
    if shapes.dense_mlp is not None and _runs(shapes, DenseMlpSpec):
        _require_divides(by_tp, layout.tp, shapes.dense_mlp.width, "dense MLP columns")
    if shapes.kda is not None:
        _require_divides(by_tp, layout.tp, shapes.kda.heads, "recurrent heads")
    if not _runs(shapes, MoeSpec):
        return
    sizes = {"dp": layout.dp, "tp": layout.tp, "cp": layout.cp}
    by_all = " x ".join(f"parallel.{key}={size}" for key, size in sizes.items() if size > 1)
    if layout.whole_experts:
        _require_divides(by_all, layout.ranks, shapes.moe.experts, "experts")
    else:
        _require_divides(by_all, layout.ranks, shapes.moe.expert_width, "expert columns")
    _require_divides(by_all, layout.ranks, shapes.moe.shared_width, "shared expert columns")


def _require_divides(setting: str, ranks: int, size: int, what: str) -> None:
    if size % ranks:
        divisors = ", ".join(str(count) for count in range(1, min(size, 4 * ranks) + 1) if size % count == 0)
        raise DsaError(f"{setting} does not divide the model's {size} {what}. Sizes that do include {divisors}.")


def _require_divided_drafter(tp: int, drafter: DrafterShapes) -> None:
    splits_key_heads = drafter.key_heads % tp == 0 or tp % drafter.key_heads == 0
    if drafter.heads % tp or drafter.width % tp or not splits_key_heads:
        raise DsaError(
            f"parallel.tp={tp} does not divide the drafter's {drafter.heads} heads, {drafter.key_heads} key heads and "
            f"{drafter.width} MLP columns. Choose a layout that does."
        )
