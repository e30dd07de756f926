"""Multi-head latent attention and its indexer, as differentiable PyTorch.

Shapes: B sequences, T tokens, R query rows, H heads.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demo_training.recipe import Shape

Policy = Literal["dense", "indexer", "random", "recent"]
KeyValues = tuple[Tensor, Tensor]

MASKED = -30_000.0  # Finite, so that a wholly masked tile or a zero-probability term cannot produce a NaN.
BLOCK_ROWS = 1024  # Sparse rows go in blocks: it bounds the per-head index scores and skips most future keys.


@dataclass
class Probe:
    """One indexer's scores on the probed rows, beside the dense attention of each layer that it selects for."""

    scores: Tensor  # [B, R, T]
    attention: list[Tensor] = field(default_factory=list)  # [B, R, T] each, averaged over heads

    def target(self) -> Tensor:
        return torch.stack(self.attention).mean(0)


@dataclass
class Selection:
    """How one pass chooses keys, and the choice that an indexer's owner hands to the layers after it."""

    policy: Policy
    probed_rows: Tensor | None = None
    masks: list[Tensor] = field(default_factory=list)  # Additive, [B, 1, R, keys so far] for each block of rows.
    probes: list[Probe] = field(default_factory=list)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.float())  # The fused kernel wants input and weight of one dtype.


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


def rotations(shape: Shape, start: int, length: int, device: torch.device) -> Tensor:
    """RoPE as unit complex numbers, [T, 1, pairs]."""
    width = shape.qk_rope_head_dim
    frequencies = float(shape.rope_theta) ** (-torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(start, start + length, device=device)[:, None, None] * frequencies
    return torch.polar(torch.ones_like(angles), angles)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """Rotate the interleaved pairs of x, [B, T, H, 2 * pairs]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotation).flatten(-2).to(x.dtype)


def is_future(rows: Tensor, keys: int) -> Tensor:
    return torch.arange(keys, device=rows.device) > rows[:, None]


class Indexer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.wq_b = linear(shape.q_lora_rank, shape.index_n_heads * shape.index_head_dim)
        self.wk = linear(shape.hidden_size, shape.index_head_dim)
        self.k_norm = nn.LayerNorm(shape.index_head_dim, eps=1e-6)
        self.weights_proj = linear(shape.hidden_size, shape.index_n_heads, gain=0.5)

    def forward(self, x: Tensor, q_latent: Tensor, rotation: Tensor, selection: Selection, dtype: torch.dtype) -> None:
        """Replace the selection's masks and add a probe to it."""
        keys = self._rotate_front(self.k_norm(self.wk(x).float())[:, :, None], rotation)[:, :, 0].to(dtype)
        if (rows := selection.probed_rows) is not None:
            scores = self._score(x[:, rows], q_latent[:, rows], rotation[rows], keys)
            selection.probes.append(Probe(scores.float().masked_fill(is_future(rows, x.shape[1]), MASKED)))
        if selection.policy != "dense":
            selection.masks = [
                self._mask(x, q_latent, rotation, keys, start, selection.policy)
                for start in range(0, x.shape[1], BLOCK_ROWS)
            ]

    def _rotate_front(self, x: Tensor, rotation: Tensor) -> Tensor:
        width = self.shape.qk_rope_head_dim
        return torch.cat([rotate(x[..., :width], rotation), x[..., width:]], dim=-1)

    def _score(self, x: Tensor, q_latent: Tensor, rotation: Tensor, keys: Tensor) -> Tensor:
        heads, width = self.shape.index_n_heads, self.shape.index_head_dim
        queries = self._rotate_front(self.wq_b(q_latent).unflatten(-1, (heads, width)), rotation)
        per_head = (queries.flatten(1, 2) @ keys.mT).relu_().unflatten(1, (-1, heads))  # [B, R, H, keys]
        gates = self.weights_proj(x) * (heads * width) ** -0.5
        return (gates[:, :, None] @ per_head).squeeze(2)

    @torch.no_grad()
    def _mask(self, x: Tensor, q_latent: Tensor, rotation: Tensor, keys: Tensor, start: int, policy: Policy) -> Tensor:
        stop = min(start + BLOCK_ROWS, x.shape[1])
        size = (len(x), stop - start, stop)
        if policy == "indexer":
            scores = self._score(x[:, start:stop], q_latent[:, start:stop], rotation[start:stop], keys[:, :stop])
        elif policy == "random":
            scores = torch.rand(size, device=x.device)
        else:
            scores = torch.arange(stop, dtype=torch.float32, device=x.device).expand(size)
        future = is_future(torch.arange(start, stop, device=x.device), stop)
        best = scores.masked_fill(future, -torch.inf).topk(min(self.shape.index_topk, stop), sorted=False).indices
        # Early rows have fewer than index_topk keys, so their best include future ones.
        return keys.new_full(size, MASKED).scatter_(-1, best, 0.0).masked_fill_(future, MASKED)[:, None]


class Attention(nn.Module):
    def __init__(self, shape: Shape, owns_indexer: bool) -> None:
        super().__init__()
        self.shape = shape
        heads = shape.num_attention_heads
        self.q_a_proj = linear(shape.hidden_size, shape.q_lora_rank)
        self.q_a_layernorm = RMSNorm(shape.q_lora_rank, shape.rms_norm_eps)
        self.q_b_proj = linear(shape.q_lora_rank, heads * (shape.qk_nope_head_dim + shape.qk_rope_head_dim), gain=0.5)
        self.kv_a_proj_with_mqa = linear(shape.hidden_size, shape.kv_lora_rank + shape.qk_rope_head_dim)
        self.kv_a_layernorm = RMSNorm(shape.kv_lora_rank, shape.rms_norm_eps)
        self.kv_b_proj = linear(shape.kv_lora_rank, heads * (shape.qk_nope_head_dim + shape.v_head_dim))
        self.o_proj = linear(heads * shape.v_head_dim, shape.hidden_size, gain=0.3)
        self.indexer = Indexer(shape) if owns_indexer else None

    def forward(
        self, x: Tensor, rotation: Tensor, selection: Selection, reused: KeyValues | None = None
    ) -> tuple[Tensor, KeyValues]:
        """With `reused`, attend to an earlier call's keys under its selection, as the later draft steps do."""
        q_latent = self.q_a_layernorm(self.q_a_proj(x))
        q = self._queries(q_latent, rotation)
        k, v = reused or self._keys_and_values(x, rotation)
        if reused is None:
            if self.indexer is not None:
                # Detached: the indexer imitates the model, and must not bend the model towards being easy to imitate.
                self.indexer(x.detach(), q_latent.detach(), rotation, selection, q.dtype)
            if selection.probed_rows is not None:
                selection.probes[-1].attention.append(_dense_weights(q, k, selection.probed_rows))
        out = _attend_densely(q, k, v) if selection.policy == "dense" else _attend_sparsely(q, k, v, selection.masks)
        return self.o_proj(out.transpose(1, 2).flatten(2)), (k, v)

    def extend(self, x: Tensor, rotation: Tensor, cache: KeyValues, start: int) -> Tensor:
        """Dense attention for whole prompts, or for one token after `start` cached ones."""
        q, end = self._queries(self.q_a_layernorm(self.q_a_proj(x)), rotation), start + x.shape[1]
        k, v = (part[:, :, :end] for part in cache)
        k[:, :, start:], v[:, :, start:] = self._keys_and_values(x, rotation)
        out = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v if start else _attend_densely(q, k, v)
        return self.o_proj(out.transpose(1, 2).flatten(2))

    def _queries(self, q_latent: Tensor, rotation: Tensor) -> Tensor:
        shape = self.shape
        q = self.q_b_proj(q_latent).unflatten(-1, (shape.num_attention_heads, -1))
        q_nope, q_rope = q.split([shape.qk_nope_head_dim, shape.qk_rope_head_dim], dim=-1)
        return torch.cat([q_nope, rotate(q_rope, rotation)], dim=-1).transpose(1, 2)

    def _keys_and_values(self, x: Tensor, rotation: Tensor) -> KeyValues:
        shape = self.shape
        latent, k_rope = self.kv_a_proj_with_mqa(x).split([shape.kv_lora_rank, shape.qk_rope_head_dim], dim=-1)
        expanded = self.kv_b_proj(self.kv_a_layernorm(latent)).unflatten(-1, (shape.num_attention_heads, -1))
        k_nope, v = expanded.split([shape.qk_nope_head_dim, shape.v_head_dim], dim=-1)
        k_rope = rotate(k_rope[:, :, None], rotation).expand(-1, -1, shape.num_attention_heads, -1)
        return torch.cat([k_nope, k_rope], dim=-1).transpose(1, 2), v.transpose(1, 2)


def _attend_densely(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    width = v.shape[-1]
    padded = F.pad(v, (0, q.shape[-1] - width))  # The flash kernel takes only values as wide as the keys.
    return F.scaled_dot_product_attention(q, k, padded, is_causal=True)[..., :width]


def _attend_sparsely(q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor]) -> Tensor:
    blocks = [
        F.scaled_dot_product_attention(rows, k[:, :, : mask.shape[-1]], v[:, :, : mask.shape[-1]], mask)
        for rows, mask in zip(q.split(BLOCK_ROWS, dim=2), masks, strict=True)
    ]
    return torch.cat(blocks, dim=2)


@torch.no_grad()
def _dense_weights(q: Tensor, k: Tensor, rows: Tensor) -> Tensor:
    logits = (q[:, :, rows] * q.shape[-1] ** -0.5) @ k.mT
    return logits.masked_fill_(is_future(rows, k.shape[2]), MASKED).softmax(-1, dtype=torch.float32).mean(1)
