"""Which rank holds what. It is arithmetic alone, which `plan` shares."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from dsa_runtime.config.dspark import DrafterShapes
from dsa_runtime.config.layers import DenseMlpSpec, LayerSpec, MlpSpec
from dsa_runtime.config.settings import ParallelSettings
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError
from dsa_runtime.memory.layout import GROUP
from dsa_runtime.memory.paging import cdiv


class Cut(NamedTuple):
    """A rank's slice of a matrix. It may reach past the end, where it holds zeros."""

    axis: int
    start: int
    size: int
    whole: int


@dataclass(frozen=True)
class Layout:
    """Neighbouring ranks form a tensor group, since those exchange the most."""

    tp: int = 1
    cp: int = 1
    layer_split: bool = False
    whole_experts: bool = False
    alone: bool = False
    rank: int = 0

    @property
    def ranks(self) -> int:
        return self.tp * self.cp

    @property
    def tensor_ranks(self) -> range:
        """Those of this rank's tensor group."""
        first = self.rank - self.rank % self.tp
        return range(first, first + self.tp)

    @property
    def context_ranks(self) -> range:
        return range(self.rank % self.tp, self.ranks, self.tp)

    def share(self, shapes: Shapes) -> Shapes:
        """What this rank computes. It has the whole of the indexers, the routers and MLA's down projections."""
        return replace(
            shapes,
            vocab=cdiv(shapes.vocab, self.tp),
            stored_layers=tuple(self._layer_share(layer) for layer in shapes.stored_layers),
            mtp=replace(shapes.mtp, layer=self._layer_share(shapes.mtp.layer)),
            drafter=None if shapes.drafter is None else self._drafter_share(shapes.drafter),
        )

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

    def _drafter_share(self, drafter: DrafterShapes) -> DrafterShapes:
        return replace(
            drafter,
            heads=drafter.heads // self.tp,
            key_heads=cdiv(drafter.key_heads, self.tp),
            width=drafter.width // self.tp,
        )

    def cuts(self, s: Shapes) -> dict[tuple[str, str], Cut]:
        """By a tensor's module and its own name. A recurrent layer's `self_attn` is called "kda" here."""

        def cut(axis: int, whole: int, ranks: int) -> Cut:
            return Cut(axis, self.rank % ranks * cdiv(whole, ranks), cdiv(whole, ranks), whole)

        found = {
            (s.prefix.rpartition(".")[2], "embed_tokens"): cut(0, s.vocab, self.tp),
            ("", "lm_head"): cut(0, s.vocab, self.tp),
            ("self_attn", "q_b_proj"): cut(0, s.heads * (s.nope + s.rope), self.tp),
            ("self_attn", "kv_b_proj"): cut(0, s.heads * (s.nope + s.value), self.tp),
            ("self_attn", "o_proj"): cut(1, s.heads * s.value, self.tp),
        }
        if s.kda is not None:
            width = s.kda.heads * s.kda.dim
            wide = [f"{part}_proj" for part in ("q", "k", "v", "f_b", "g_b")] + [f"{part}_conv1d" for part in "qkv"]
            found |= {("kda", name): cut(0, width, self.tp) for name in (*wide, "dt_bias")}
            found |= {("kda", name): cut(0, s.kda.heads, self.tp) for name in ("b_proj", "A_log")}
            found["kda", "o_proj"] = cut(1, width, self.tp)
        if (d := s.drafter) is not None:
            copies = cdiv(self.tp, d.key_heads)  # with fewer key heads than ranks, neighbours have the same one
            size = cdiv(d.key_heads, self.tp) * d.dim
            keys = Cut(0, self.rank % self.tp // copies * size, size, d.key_heads * d.dim)
            found |= {("drafter", "k_proj"): keys, ("drafter", "v_proj"): keys}
            found["drafter", "q_proj"], found["drafter", "o_proj"] = (cut(n, d.heads * d.dim, self.tp) for n in (0, 1))
        for module, width, ranks in (
            ("drafter", d.width if d else 0, self.tp),
            ("mlp", s.dense_width, self.tp),
            ("shared_experts", s.shared_width, self.ranks),
            ("experts", s.expert_width, 1 if self.whole_experts else self.ranks),
        ):
            for matrix, axis in (("gate_proj", 0), ("up_proj", 0), ("down_proj", 1)):
                found[module, matrix] = cut(axis, width, ranks)
        return {key: own for key, own in found.items() if own.size < own.whole}

    def owners(self, s: Shapes) -> list[int]:
        """Under the layer split, the context rank that keeps each layer's caches."""
        return [rank for rank in range(self.cp) for _ in range(cdiv(s.layers - rank, self.cp))]

    def kept_layers(self, s: Shapes) -> dict[int, bool]:
        """This rank's `cached_layers`. Every rank keeps the MTP layer's, which a round reads many times."""
        owners = dict(enumerate(self.owners(s))) if self.layer_split else {}
        own = self.rank // self.tp
        return {layer: indexes for layer, indexes in s.cached_layers.items() if owners.get(layer, own) == own}

    def describe(self) -> str:
        parts = [f"tp {self.tp}"] * (self.tp > 1) + [f"cp {self.cp}"] * (self.cp > 1)
        parts += ["layer split"] * self.layer_split + ["experts whole" if self.whole_experts else "experts by width"]
        count = f"rank 0 of {self.ranks} alone, collectives skipped" if self.alone else self.ranks
        return f"{count} ({', '.join(parts)})"


def resolve_layout(given: ParallelSettings, s: Shapes, rank: int = 0) -> Layout:
    """Refuses one that does not divide the model."""
    tp, ranks, has_experts = given.tp, given.tp * given.cp, any(s.has_experts) or s.uses_mtp
    # By width every rank has the same work, but a slice that cuts the FP8 blocks takes twice the memory.
    by_width = s.expert_width % (ranks * (GROUP if s.fp8 else 1)) == 0 or s.experts % ranks != 0
    whole = ranks > 1 and has_experts and (not by_width if given.experts == "auto" else given.experts == "whole")
    both = " x ".join(f"parallel.{key}={n}" for key, n in (("tp", tp), ("cp", given.cp)) if n > 1)
    sizes = [(f"parallel.tp={tp}", tp, s.heads, "attention heads")]
    sizes += [(f"parallel.tp={tp}", tp, s.dense_width, "dense MLP columns")] * (not all(s.has_experts))
    if s.kda is not None:
        sizes.append((f"parallel.tp={tp}", tp, s.kda.heads, "recurrent heads"))
        if given.cp > 1:
            raise DsaError(
                "parallel.cp deals out a request's rows, which recurrent layers need in order. Use parallel.tp."
            )
    if (d := s.drafter) and (d.heads % tp or d.width % tp or (d.key_heads % tp and tp % d.key_heads)):
        raise DsaError(
            f"parallel.tp={tp} does not divide the drafter's {d.heads} heads, {d.key_heads} key heads and {d.width} "
            "MLP columns. Choose a layout that does."
        )
    if has_experts:
        sizes.append((both, ranks, s.experts, "experts") if whole else (both, ranks, s.expert_width, "expert columns"))
        sizes.append((both, ranks, s.shared_width, "shared expert columns"))
    for setting, count, size, name in sizes:
        if size % count:
            raise DsaError(f"{setting} does not divide the model's {size} {name}. Choose a layout that does.")
    if given.layer_split and given.cp > s.layers:
        raise DsaError(f"parallel.layer_split cannot share {s.layers} layers among parallel.cp={given.cp}. Lower it.")
    return Layout(tp, given.cp, given.layer_split, whole, given.alone, rank)
