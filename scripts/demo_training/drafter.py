"""The DSpark drafter for training, at many anchors of a text at once. Modules carry the checkpoint's names."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demo_training.attention import RMSNorm, linear
from demo_training.recipe import DrafterShape, Shape


class Layer(nn.Module):
    def __init__(self, shape: DrafterShape, hidden: int) -> None:
        super().__init__()
        self.shape, eps, width = shape, shape.rms_norm_eps, shape.intermediate_size
        queries, keys = shape.num_attention_heads * shape.head_dim, shape.num_key_value_heads * shape.head_dim
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.self_attn = nn.ModuleDict(
            {
                "q_proj": linear(hidden, queries),
                "k_proj": linear(hidden, keys),
                "v_proj": linear(hidden, keys),
                "o_proj": linear(queries, hidden, gain=0.5),
                "q_norm": RMSNorm(shape.head_dim, eps),
                "k_norm": RMSNorm(shape.head_dim, eps),
            }
        )
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": linear(hidden, width),
                "up_proj": linear(hidden, width),
                "down_proj": linear(width, hidden, 0.5),
            }
        )

    def forward(self, x: Tensor, context: Tensor, angles: Tensor, visible: Tensor) -> Tensor:
        """Keys, `angles` and the columns of `visible` are the context's and then the blocks'."""
        own, normed = self.self_attn, self.input_layernorm(x)
        both, group = (
            torch.cat([context, normed], dim=1),
            self.shape.num_attention_heads // self.shape.num_key_value_heads,
        )

        def heads(part: str, inputs: Tensor) -> Tensor:
            return own[f"{part}_proj"](inputs).unflatten(-1, (-1, self.shape.head_dim)).transpose(1, 2)

        q = _rotate(own["q_norm"](heads("q", normed)), angles[context.shape[1] :])
        k, v = _rotate(own["k_norm"](heads("k", both)), angles), heads("v", both)
        out = F.scaled_dot_product_attention(q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), visible)
        x = x + own["o_proj"](out.transpose(1, 2).flatten(2))
        normed = self.post_attention_layernorm(x)
        return x + self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](normed)) * self.mlp["up_proj"](normed))


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1)


class Drafter(nn.Module):
    def __init__(self, shape: DrafterShape, target: Shape) -> None:
        super().__init__()
        self.shape, hidden, rank = shape, target.hidden_size, shape.markov_rank
        self.fc, self.hidden_norm = (
            linear(len(shape.target_layer_ids) * hidden, hidden),
            RMSNorm(hidden, shape.rms_norm_eps),
        )
        self.layers = nn.ModuleList(Layer(shape, hidden) for _ in range(shape.num_hidden_layers))
        self.norm = RMSNorm(hidden, shape.rms_norm_eps)
        self.markov_head = nn.ModuleDict(
            {"markov_w1": nn.Embedding(target.vocab_size, rank), "markov_w2": linear(rank, target.vocab_size, gain=0.1)}
        )
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(hidden + rank, 1)})

    def forward(self, taps: Tensor, previous: Tensor, embed: nn.Module, head: nn.Module) -> tuple[Tensor, Tensor]:
        """Draft logits [B, anchors, block, vocab], and the confidences' logits.

        `previous` [B, anchors, block] are the tokens before the drafts, the anchor first. The anchors are consecutive,
        and the first is at position sliding_window - 1 of `taps`.
        """
        shape, (_, anchors, block), device = self.shape, previous.shape, taps.device
        tokens = torch.where(torch.arange(block, device=device) == 0, previous, shape.mask_token_id)
        anchor = torch.arange(anchors, device=device).repeat_interleave(block)[:, None] + shape.sliding_window - 1
        position, earlier = (
            anchor + torch.arange(block, device=device).repeat(anchors)[:, None],
            torch.arange(taps.shape[1], device=device),
        )
        visible = torch.cat(
            [(earlier < anchor) & (position - earlier < shape.sliding_window), anchor == anchor.T], dim=1
        )
        frequencies = float(shape.rope_theta) ** (-torch.arange(0, shape.head_dim, 2, device=device) / shape.head_dim)
        angles = torch.cat([earlier[:, None], position]) * frequencies

        x, context = embed(tokens.flatten(1)), self.hidden_norm(self.fc(taps))
        for layer in self.layers:
            x = layer(x, context, angles, visible)
        states, before = self.norm(x).unflatten(1, (anchors, block)), self.markov_head["markov_w1"](previous)
        confidence = self.confidence_head["proj"](torch.cat([states, before], dim=-1))[..., 0]
        return head(states) + self.markov_head["markov_w2"](before), confidence.float()
