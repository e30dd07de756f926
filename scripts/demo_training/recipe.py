"""Every number that defines the demo model and its training."""

from dataclasses import dataclass

MAX_FOLDER_BYTES, MAX_DRAFTER_BYTES = 12_000_000, 4_000_000


@dataclass(frozen=True)
class Shape:
    """The architecture, under the names that config.json uses."""

    vocab_size: int = 2048
    hidden_size: int = 256
    num_hidden_layers: int = 4
    max_position_embeddings: int = 8192
    rms_norm_eps: float = 1e-5
    rope_theta: int = 8_000_000

    num_attention_heads: int = 8
    q_lora_rank: int = 128
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 32
    qk_rope_head_dim: int = 64
    v_head_dim: int = 32

    index_n_heads: int = 32
    index_head_dim: int = 128
    index_topk: int = 128
    index_topk_freq: int = 2
    index_skip_topk_offset: int = 1

    first_k_dense_replace: int = 1
    intermediate_size: int = 1024
    moe_intermediate_size: int = 128
    n_routed_experts: int = 8
    num_experts_per_tok: int = 2
    routed_scaling_factor: float = 2.5

    def owns_indexer(self, layer: int) -> bool:
        is_mtp = layer == self.num_hidden_layers
        return is_mtp or max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace


@dataclass(frozen=True)
class Stage:
    name: str
    time_share: float
    sparse: bool
    length: int
    batch: int
    draft_batch: int  # Three draft steps cost almost as much as the model, so only these sequences get them.


@dataclass(frozen=True)
class Schedule:
    seed: int = 0
    learning_rate: float = 3e-3
    weight_decay: float = 0.2
    max_gradient_norm: float = 1.0
    warmup_share: float = 0.02
    decay_share: float = 0.6

    def rate_factor(self, progress: float) -> float:
        """Linear warm-up, plateau, linear decay; `progress` is the share of the time budget spent."""
        return max(0.01, min(progress / self.warmup_share, 1.0, (1.0 - progress) / self.decay_share))


@dataclass(frozen=True)
class Recipe(Schedule):
    # Dense attention is several times cheaper to train than masked attention, so it does most of the learning.
    stages: tuple[Stage, ...] = (
        Stage("dense-short", time_share=0.55, sparse=False, length=1024, batch=64, draft_batch=16),
        Stage("dense-long", time_share=0.12, sparse=False, length=8192, batch=8, draft_batch=2),
        Stage("sparse-short", time_share=0.16, sparse=True, length=2048, batch=24, draft_batch=12),
        Stage("sparse-long", time_share=0.17, sparse=True, length=8192, batch=4, draft_batch=2),
    )
    draft_steps: int = 3
    draft_loss_weight: float = 0.3
    rows_per_probe: int = 32  # The indexers learn from one query row in this many.
    evaluation_lengths: tuple[int, ...] = (1024, 8192)


@dataclass(frozen=True)
class DrafterShape:
    """The DSpark drafter, under the names that its config.json uses."""

    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    head_dim: int = 64
    intermediate_size: int = 704
    rms_norm_eps: float = 1e-6
    rope_theta: int = 10_000
    sliding_window: int = 128
    block_size: int = 7
    markov_rank: int = 64
    mask_token_id: int = 1
    target_layer_ids: tuple[int, ...] = (1, 2, 3)
    confidence_logprob_weight: float = 0.25  # Only the runtime reads it.


@dataclass(frozen=True)
class DrafterRecipe(Schedule):
    learning_rate: float = 4e-3
    weight_decay: float = 0.05
    prompt_tokens: int = 256
    new_tokens: int = 55  # Longer greedy texts are mostly loops.
    sampled_share: float = 0.25  # The other texts are greedy.
    temperature: float = 0.8
    texts: int = 2048  # They are written at once, and each is used twice.
    batch: int = 64
    position_decay: float = 0.8  # A later draft matters only if the earlier ones were right.
    confidence_loss_weight: float = 1.0
