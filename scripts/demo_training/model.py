"""The GLM-5.2 architecture for training. Modules carry the checkpoint's names."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demo_training.attention import Attention, KeyValues, RMSNorm, Selection, linear, rotations
from demo_training.recipe import Shape

BALANCING_STEP = 1e-3


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate_proj = linear(shape.hidden_size, shape.intermediate_size)
        self.up_proj = linear(shape.hidden_size, shape.intermediate_size)
        self.down_proj = linear(shape.intermediate_size, shape.hidden_size, gain=0.3)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Router(nn.Module):
    e_score_correction_bias: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.weight = nn.Parameter(0.02 * torch.randn(shape.n_routed_experts, shape.hidden_size))
        self.register_buffer("e_score_correction_bias", torch.zeros(shape.n_routed_experts))

    def forward(self, x: Tensor) -> Tensor:
        """Every routed expert's weight for each token; zero unless chosen."""
        with torch.autocast(x.device.type, enabled=False):
            scores = F.linear(x, self.weight).sigmoid()
        with torch.no_grad():
            best = (scores + self.e_score_correction_bias).topk(self.shape.num_experts_per_tok, sorted=False).indices
            chosen = torch.zeros_like(scores).scatter_(-1, best, 1.0)
            if self.training:
                load = chosen.sum((0, 1))
                self.e_score_correction_bias.add_((load.mean() - load).sign(), alpha=BALANCING_STEP)
        weights = scores * chosen
        return weights * (self.shape.routed_scaling_factor / (weights.sum(-1, keepdim=True) + 1e-20))


class Experts(nn.Module):
    """The routed experts and then the shared one, stacked.

    All of them run on every token. At this size three wide products beat sorting tokens by expert.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        count, width, hidden = shape.n_routed_experts + 1, shape.moe_intermediate_size, shape.hidden_size
        self.gate = Router(shape)
        self.gate_proj = nn.Parameter(torch.randn(count, width, hidden) * hidden**-0.5)
        self.up_proj = nn.Parameter(torch.randn(count, width, hidden) * hidden**-0.5)
        self.down_proj = nn.Parameter(torch.randn(count, hidden, width) * 0.15 * width**-0.5)

    def forward(self, x: Tensor) -> Tensor:
        inner = F.silu(F.linear(x, self.gate_proj.flatten(0, 1))) * F.linear(x, self.up_proj.flatten(0, 1))
        weights = F.pad(self.gate(x), (0, 1), value=1.0).to(inner.dtype)
        weighted = inner.unflatten(-1, (len(self.gate_proj), -1)) * weights[..., None]
        return F.linear(weighted.flatten(-2), self.down_proj.transpose(0, 1).flatten(1))


class Block(nn.Module):
    def __init__(self, shape: Shape, layer: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.self_attn = Attention(shape, shape.owns_indexer(layer))
        self.post_attention_layernorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.mlp = Mlp(shape) if shape.is_dense(layer) else Experts(shape)

    def forward(
        self, x: Tensor, rotation: Tensor, selection: Selection, reused: KeyValues | None = None
    ) -> tuple[Tensor, KeyValues]:
        attended, key_values = self.self_attn(self.input_layernorm(x), rotation, selection, reused)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), key_values


class MtpBlock(Block):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, shape.num_hidden_layers)
        self.enorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.hnorm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.eh_proj = linear(2 * shape.hidden_size, shape.hidden_size)
        self.shared_head = nn.ModuleDict({"norm": RMSNorm(shape.hidden_size, shape.rms_norm_eps)})

    def merge(self, embedded: Tensor, state: Tensor) -> Tensor:
        return self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(state)], dim=-1)).float()


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.embed_tokens = nn.Embedding(shape.vocab_size, shape.hidden_size)
        self.layers = nn.ModuleList(Block(shape, layer) for layer in range(shape.num_hidden_layers))
        self.norm = RMSNorm(shape.hidden_size, shape.rms_norm_eps)
        self.lm_head = linear(shape.hidden_size, shape.vocab_size, gain=0.3)
        self.mtp = MtpBlock(shape)

    def forward(self, tokens: Tensor, selection: Selection) -> Tensor:
        """The state after the final norm, [B, T, hidden]; `lm_head` turns it into logits."""
        rotation = rotations(self.shape, 0, tokens.shape[1], tokens.device)
        x = self.embed_tokens(tokens)
        for layer in self.layers:
            x, _ = layer(x, rotation, selection)
        return self.norm(x)

    def draft(self, tokens: Tensor, state: Tensor, selection: Selection, steps: int) -> list[Tensor]:
        """Logits of a draft chain started at every row. Those of step s line up with the model's logits[:, s:].

        As in decoding, the steps after the first see only the first's keys, under its selection.
        """
        logits = []
        key_values = None
        for step in range(1, steps + 1):
            # Rolling keeps the length that the masks have. Only the last rows get wrong tokens, and they are dropped.
            x = self.mtp.merge(self.embed_tokens(tokens.roll(-step, dims=1)), state)
            rotation = rotations(self.shape, step - 1, tokens.shape[1], tokens.device)
            x, key_values = self.mtp(x, rotation, selection, key_values)
            state = self.mtp.shared_head["norm"](x)
            logits.append(self.lm_head(state[:, :-step]))
        return logits
