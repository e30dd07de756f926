"""A parsed config.json: a model's layer specs, and the few sizes that belong to no layer."""

from dataclasses import dataclass, replace

from dsa_runtime.config.caches import CacheSpec, KdaStateSpec, OpenPoolSpec
from dsa_runtime.config.dspark import DrafterShapes
from dsa_runtime.config.layers import (
    DenseMlpSpec,
    HyperConnectionSpec,
    IndexerSpec,
    KdaSpec,
    LayerSpec,
    MlaSpec,
    MoeSpec,
    ResidualSpec,
)
from dsa_runtime.config.quantization import ALIGNMENT, Quantization
from dsa_runtime.errors import DsaError


@dataclass(frozen=True)
class Storage:
    """How a checkpoint names and stores its tensors."""

    prefix: str  # of the decoder's tensors
    tied_head: bool
    quantization: Quantization | None
    float_bytes: int  # of a value that is not quantized
    skipped_prefixes: tuple[str, ...]  # of tensors that are knowingly not loaded, such as a vision tower's
    unquantized_modules: tuple[str, ...]  # that the published checkpoint leaves in BF16; random weights do likewise

    def layer_name(self, number: int) -> str:
        return f"{self.prefix}.layers.{number}"

    @property
    def embedding_name(self) -> str:
        return f"{self.prefix}.embed_tokens.weight"

    @property
    def alignment(self) -> int:
        """A rank's slice of a matrix takes no more than its share of the memory if it is a multiple of this."""
        return 1 if self.quantization is None else ALIGNMENT


@dataclass(frozen=True)
class MtpShapes:
    """The multi-token prediction layers, which a checkpoint stores behind the model's own. Only the first can run."""

    count: int  # that config.json names, which may be 0
    layer: LayerSpec
    reuses_selection: bool  # later drafts of a round reuse the first one's
    projection_columns: range  # of `eh_proj`, whose input is a token's embedding and then a state


@dataclass(frozen=True)
class Shapes:
    """A whole model, or one rank's share of it (see `Layout.share`)."""

    model_type: str
    vocab: int
    hidden: int
    max_positions: int
    eps: float  # of the RMS norms
    eos_tokens: tuple[int, ...]
    storage: Storage
    stored_layers: tuple[LayerSpec, ...]  # all of the checkpoint's, without MTP's
    mtp: MtpShapes
    # What runs, which the settings decide:
    layers: int  # the first so many of `stored_layers`
    uses_mtp: bool = False
    drafter: DrafterShapes | None = None

    def first_layers(self, count: int) -> "Shapes":
        if count > self.layers:
            raise DsaError(f"model.layers is {count}, but the model has only {self.layers}.")
        needed = 1 + next(layer.number for layer in self.layer_specs if layer.indexer is not None)
        if count < needed:
            raise DsaError(f"model.layers must be at least {needed}, for one that attends.")
        return replace(self, layers=count)

    @property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        """The model's own layers that run, in order."""
        return self.stored_layers[: self.layers]

    @property
    def mtp_spec(self) -> LayerSpec | None:
        """The MTP layer, if it runs."""
        return self.mtp.layer if self.uses_mtp else None

    @property
    def running_layers(self) -> tuple[LayerSpec, ...]:
        """`layer_specs`, and then the MTP layer if it runs."""
        return self.layer_specs if self.mtp_spec is None else (*self.layer_specs, self.mtp_spec)

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """The layers whose outputs a drafter reads."""
        return () if self.drafter is None else self.drafter.taps

    @property
    def mtp_layers(self) -> range:
        """The numbers under which a checkpoint may store MTP layers."""
        first = len(self.stored_layers)
        return range(first, first + self.mtp.count)

    def leaves_out(self, number: int) -> bool:
        """Whether config.json has a layer of this number that does not run."""
        is_running_mtp = self.uses_mtp and number == self.mtp.layer.number
        return self.layers <= number < self.mtp_layers.stop and not is_running_mtp

    @property
    def cache_specs(self) -> tuple[tuple[int, CacheSpec], ...]:
        """Every cache with its layer's number: the model's, the MTP layer's, then a DSpark drafter's.

        A DSpark drafter numbers its layers from 0 again, and only they have a `DraftCacheSpec`.
        """
        specs = [(layer.number, cache) for layer in self.running_layers for cache in layer.caches]
        if self.drafter is not None:
            specs += enumerate(self.drafter.caches)
        return tuple(specs)

    @property
    def has_state(self) -> bool:
        """Whether a request has state besides its pages, which its rows must advance in order."""
        return any(isinstance(cache, KdaStateSpec | OpenPoolSpec) for _, cache in self.cache_specs)

    @property
    def recurrent_layers(self) -> list[int]:
        return [layer.number for layer in self.layer_specs if isinstance(layer.attention, KdaSpec)]

    @property
    def mtp_prefix(self) -> str:
        """What the names of the MTP layer's tensors begin with."""
        return self.storage.layer_name(self.mtp.layer.number) + "."

    @property
    def cached_layers(self) -> dict[int, bool]:
        """The MLA layers that run, by number, and whether each owns an indexer."""
        attending = [layer for layer in self.running_layers if isinstance(layer.attention, MlaSpec)]
        return {layer.number: layer.indexer is not None for layer in attending}

    # In the supported models, all parts of one kind have the same sizes. These give them without naming a layer.

    @property
    def mla(self) -> MlaSpec:
        return next(layer.attention for layer in self.stored_layers if isinstance(layer.attention, MlaSpec))

    @property
    def indexer(self) -> IndexerSpec:
        return next(layer.indexer for layer in self.stored_layers if layer.indexer is not None)

    @property
    def kda(self) -> KdaSpec | None:
        return next((layer.attention for layer in self.stored_layers if isinstance(layer.attention, KdaSpec)), None)

    @property
    def dense_mlp(self) -> DenseMlpSpec | None:
        return next((layer.mlp for layer in self.stored_layers if isinstance(layer.mlp, DenseMlpSpec)), None)

    @property
    def moe(self) -> MoeSpec:
        layers = *self.stored_layers, self.mtp.layer
        return next(layer.mlp for layer in layers if isinstance(layer.mlp, MoeSpec))

    @property
    def residual(self) -> ResidualSpec:
        return self.stored_layers[0].residual

    @property
    def hyper(self) -> HyperConnectionSpec | None:
        return self.residual if isinstance(self.residual, HyperConnectionSpec) else None
