"""Texts that the model writes itself, since those are what a drafter must guess."""

from typing import NamedTuple

import torch
from torch import Tensor

from demo_training.attention import KeyValues, rotations
from demo_training.model import Block, Model
from demo_training.recipe import DrafterRecipe, DrafterShape

PREFILL_TEXTS = 256


class Rollouts(NamedTuple):
    tokens: Tensor  # [B, new]
    states: Tensor  # [B, new - 1, hidden]: the final ones, which chose the tokens after the first
    taps: Tensor  # [B, window - 1 + new - 1, tapped layers * hidden], up to the last token but one
    greedy: Tensor  # [B]

    def pick(self, texts: Tensor) -> "Rollouts":
        return Rollouts(*(part[texts] for part in self))


def run(
    model: Model, tokens: Tensor, caches: list[KeyValues], start: int, tapped: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """The last token's final state, and every token's taps."""
    rotation, x, outputs = rotations(model.shape, start, tokens.shape[1], tokens.device), model.embed_tokens(tokens), []
    for layer, cache in zip(model.layers, caches, strict=True):
        assert isinstance(layer, Block)
        x = x + layer.self_attn.extend(layer.input_layernorm(x), rotation, cache, start)
        outputs.append(x := x + layer.mlp(layer.post_attention_layernorm(x)))
    return model.norm(x[:, -1]), torch.cat([outputs[number] for number in tapped], dim=-1).bfloat16()


@torch.no_grad()
def write(model: Model, stream: Tensor, count: int, shape: DrafterShape, recipe: DrafterRecipe) -> Rollouts:
    """Continue `count` random windows of a token stream. It must run under BF16 autocast."""
    own, device, length = model.shape, stream.device, recipe.prompt_tokens
    starts = torch.randint(len(stream) - length, (count, 1), device=device)
    prompts = stream[starts + torch.arange(length, device=device)].long()

    def cache(width: int) -> Tensor:
        return prompts.new_empty(
            count, own.num_attention_heads, length + recipe.new_tokens, width, dtype=torch.bfloat16
        )

    caches = [(cache(own.qk_nope_head_dim + own.qk_rope_head_dim), cache(own.v_head_dim)) for _ in model.layers]
    parts = [
        run(model, prompts[part], [(k[part], v[part]) for k, v in caches], 0, shape.target_layer_ids)
        for part in (slice(first, first + PREFILL_TEXTS) for first in range(0, count, PREFILL_TEXTS))
    ]
    states = [torch.cat([state for state, _ in parts])]
    taps = [torch.cat([tap[:, 1 - shape.sliding_window :] for _, tap in parts])]
    greedy = torch.rand(count, device=device) >= recipe.sampled_share

    def choose(state: Tensor) -> Tensor:
        logits = model.lm_head(state).float()
        noise = torch.empty_like(logits).exponential_().clamp_min(1e-20).log()
        return (logits - noise * (recipe.temperature * ~greedy[:, None])).argmax(1, keepdim=True)

    tokens = [choose(states[0])]
    for start in range(length, length + recipe.new_tokens - 1):
        state, tap = run(model, tokens[-1], caches, start, shape.target_layer_ids)
        states.append(state)
        taps.append(tap)
        tokens.append(choose(state))
    return Rollouts(torch.cat(tokens, 1), torch.stack(states[1:], 1), torch.cat(taps, 1), greedy)
