"""Short names for sizes that the layer specs hold, such as `shapes.index_topk` for `shapes.indexer.top_k`."""

from typing import Any

from dsa_runtime.config.layers import MoeSpec, Yarn


class FlatShapes:
    """A base of `Shapes`. It stores nothing."""

    @property
    def heads(self: Any) -> int:
        return self.mla.heads

    @property
    def query_rank(self: Any) -> int:
        return self.mla.query_rank

    @property
    def latent(self: Any) -> int:
        return self.mla.latent

    @property
    def nope(self: Any) -> int:
        return self.mla.nope

    @property
    def rope(self: Any) -> int:
        return self.mla.rope

    @property
    def value(self: Any) -> int:
        return self.mla.value

    @property
    def theta(self: Any) -> float:
        return self.mla.rotary.theta

    @property
    def yarn(self: Any) -> Yarn | None:
        return self.mla.rotary.yarn

    @property
    def softmax_scale(self: Any) -> float:
        return self.mla.softmax_scale

    @property
    def index_heads(self: Any) -> int:
        return self.indexer.heads

    @property
    def index_dim(self: Any) -> int:
        return self.indexer.dim

    @property
    def index_topk(self: Any) -> int:
        return self.indexer.top_k

    @property
    def index_pool(self: Any) -> int:
        return self.indexer.pool

    @property
    def selection_width(self: Any) -> int:
        return self.indexer.selection_width

    @property
    def experts(self: Any) -> int:
        return self.moe.experts

    @property
    def expert_width(self: Any) -> int:
        return self.moe.expert_width

    @property
    def shared_width(self: Any) -> int:
        return self.moe.shared_width

    @property
    def experts_per_token(self: Any) -> int:
        return self.moe.experts_per_token

    @property
    def share_draft_index(self: Any) -> bool:
        return self.mtp.reuses_selection

    @property
    def float_bytes(self: Any) -> int:
        return self.storage.float_bytes

    @property
    def fp8(self: Any) -> bool:
        return self.storage.quantization is not None and self.storage.quantization.name == "fp8"

    @property
    def dense_width(self: Any) -> int:
        return 0 if self.dense_mlp is None else self.dense_mlp.width

    @property
    def owns_indexer(self: Any) -> tuple[bool, ...]:
        return tuple(layer.indexer is not None for layer in self.layer_specs)

    @property
    def has_experts(self: Any) -> tuple[bool, ...]:
        return tuple(isinstance(layer.mlp, MoeSpec) for layer in self.layer_specs)
