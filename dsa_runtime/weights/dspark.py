"""A DSpark drafter's checkpoint: where it is, how it joins the model's, and how ranks slice it."""

from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from dsa_runtime.config.architectures.dspark import parse_drafter, random_drafter
from dsa_runtime.config.dspark import DrafterShapes
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.memory.paging import cdiv
from dsa_runtime.parallel.layout import Cut, Layout
from dsa_runtime.weights.cuts import COLUMNS, ROWS, mlp_cuts
from dsa_runtime.weights.files import DEMO, Source, locate, read_json, refuse_idle_revision
from dsa_runtime.weights.formats import QUANTIZED
from dsa_runtime.weights.formats.base import Region, Shape, WeightFormat
from dsa_runtime.weights.shards import HEAD, ROPE_FREQUENCIES, UNREAD, Shards

DRAFTER = "dspark."  # before the names of the drafter's weights, to tell them from the model's
# Copies of the model's weights, and the speculators format's tables between vocabularies, which are equal here.
UNNEEDED = "embed_tokens.weight", HEAD, "verifier_lm_head.weight", "verifier_norm.weight", "t2d", "d2t"


def with_dspark(source: Source, path: str | None, revision: str | None, random: bool) -> Source:
    """Add a drafter to a model. Without a `path`, the embedded model has its own, and random weights need no files."""
    if path is None and revision is not None:
        raise DsaError("spec.revision is for a drafter on the hub. Give its id as spec.path, or leave it out.")
    if source.shapes.hyper is not None:
        raise DsaError("spec=dspark reads one residual stream, and this model has several. Use spec=mtp.")
    if path is None and source.folder != DEMO:
        if not random:
            raise DsaError(f"spec=dspark needs a drafter for {source.name}. Give its folder or hub id as spec.path.")
        return replace(source, shapes=replace(source.shapes, drafter=random_drafter(source.shapes)))
    name = str(DEMO / "dspark") if path is None else path
    folder, hub_id = locate("spec.path", name, revision)
    with blame(f"The drafter {name}"):
        shapes = replace(source.shapes, drafter=parse_drafter(read_json(folder / "config.json"), source.shapes))
    drafter = Source(name, shapes, folder, hub_id)
    refuse_idle_revision("spec.revision", revision, drafter)
    return replace(source, shapes=shapes, drafter=drafter)


class DrafterShards(Shards):
    """The drafter's files. What the model already has is skipped."""

    @cached_property
    def declared_formats(self) -> list[WeightFormat]:
        """All of them. The tensors alone decide, since a misread drafter costs drafts but changes no text."""
        return list(QUANTIZED.values())

    def wants(self, name: str) -> bool:
        return name not in UNNEEDED and not name.endswith((ROPE_FREQUENCIES, *UNREAD))


class WithDrafter:
    """A model's checkpoint and its drafter's, as one."""

    def __init__(self, model: Shards, drafter: Shards) -> None:
        self.model = model
        self.drafter = drafter

    def format_of(self, name: str) -> WeightFormat:
        return self._holder(name).format_of(name.removeprefix(DRAFTER))

    def require(self, name: str, shape: Shape) -> None:
        holder = self._holder(name)
        with blame("In the drafter") if holder is self.drafter else nullcontext():
            holder.require(name.removeprefix(DRAFTER), shape)

    def refuse_unused(self) -> None:
        self.model.refuse_unused()
        self.drafter.refuse_unused()

    def shard(self, name: str) -> Path:
        return self._holder(name).shard(name.removeprefix(DRAFTER))

    def read_weight(self, name: str, shape: Shape, region: Region = ()) -> list[Tensor]:
        return self._holder(name).read_weight(name.removeprefix(DRAFTER), shape, region)

    def _holder(self, name: str) -> Shards:
        return self.drafter if name.startswith(DRAFTER) else self.model


def drafter_cuts(layout: Layout, drafter: DrafterShapes) -> dict[str, Cut]:
    """Like `model_cuts`. With fewer key heads than ranks, neighbouring ranks hold the same one."""
    ranks_per_head = cdiv(layout.tp, drafter.key_heads)
    size = cdiv(drafter.key_heads, layout.tp) * drafter.dim
    start = layout.rank % layout.tp // ranks_per_head * size
    keys = Cut(ROWS, start, size, whole=drafter.key_heads * drafter.dim)
    query_width = drafter.heads * drafter.dim
    cuts = {}
    for number in range(len(drafter.slides)):
        layer = f"{DRAFTER}layers.{number}"
        cuts[f"{layer}.self_attn.q_proj.weight"] = layout.cut(ROWS, query_width, layout.tp)
        cuts[f"{layer}.self_attn.k_proj.weight"] = keys
        cuts[f"{layer}.self_attn.v_proj.weight"] = keys
        cuts[f"{layer}.self_attn.o_proj.weight"] = layout.cut(COLUMNS, query_width, layout.tp)
        cuts |= mlp_cuts(layout, f"{layer}.mlp", drafter.width, layout.tp)
    return cuts
