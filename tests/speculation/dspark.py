"""Random DSpark drafters in the published format, and the formulas around transformers' Qwen3 layers."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

RANK, MASK, TAPS, BLOCK = 8, 3, [0, 2], 7
SIZES = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}


@dataclass(frozen=True)
class Drafter:
    folder: Path
    config: dict
    body: transformers.Qwen3Model
    weights: dict[str, torch.Tensor]

    @property
    def overrides(self):
        return "spec=dspark", f"spec.path='{self.folder}'"

    @torch.no_grad()
    def expect(self, target, tokens, drafts):
        """Logits and confidences for `drafts`, which follow `tokens`. Nothing is cached."""
        outputs, w, length = [], self.weights, len(tokens) - 1
        hooks = [target.model.layers[n].register_forward_hook(lambda *call: outputs.append(call[2])) for n in TAPS]
        target(torch.tensor([tokens[:-1]]), use_cache=False)
        for hook in hooks:
            hook.remove()
        taps = torch.cat([out[0] if isinstance(out, tuple) else out for out in outputs], dim=2)
        context = F.rms_norm(taps @ w["fc.weight"].T, w["norm.weight"].shape, w["hidden_norm.weight"], 1e-4)
        masks = len(drafts) - 1 if self.config.get("sample_from_anchor", True) else len(drafts)
        x = target.model.embed_tokens(torch.tensor([[tokens[-1], *[MASK] * masks]]))
        positions = torch.arange(length + 1 + masks)
        back, rotation = positions[:, None] - positions, self.body.rotary_emb(x, positions[None])
        for layer, kind in zip(self.body.layers, self.config["layer_types"], strict=True):
            slides = kind == "sliding_attention"
            hidden = (back >= self.config["sliding_window"]) & slides | (back < 0) & self.config.get(
                "is_causal", slides
            )
            mask = torch.zeros(back.shape).masked_fill(hidden, -torch.inf)[None, None]
            x = x + layer.self_attn(torch.cat([context, layer.input_layernorm(x)], 1), rotation, mask)[0][:, length:]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        states = self.body.norm(x[0, -len(drafts) :])
        codes = w["markov_head.markov_w1.weight"][[tokens[-1], *drafts[:-1]]]
        sure = F.linear(torch.cat([states, codes], 1), w["confidence_head.proj.weight"], w["confidence_head.proj.bias"])
        temperatures = torch.tensor(self.config.get("confidence_temperatures", [1] * BLOCK))[: len(drafts)]
        return target.lm_head(states) + codes @ w["markov_head.markov_w2.weight"].T, (
            sure[:, 0] / temperatures
        ).sigmoid()


def write_drafter(folder, target, **changes):
    """By default one layer slides over 127 earlier tokens and the other sees all."""
    torch.manual_seed(1)
    hidden, vocab = target.config.hidden_size, target.config.vocab_size
    config = SIZES | {"hidden_size": hidden, "vocab_size": vocab, "intermediate_size": 48, "rms_norm_eps": 1e-4}
    config |= {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 128,
        "use_sliding_window": True,
    }
    config |= {
        "rope_parameters": {"rope_type": "default", "rope_theta": 500},
        "max_position_embeddings": 4096,
    } | changes
    body = transformers.Qwen3Model(transformers.Qwen3Config(**config, attn_implementation="eager")).eval()
    for tensor in body.state_dict().values():
        tensor.copy_(1 + torch.randn_like(tensor) / 5 if tensor.ndim == 1 else torch.randn_like(tensor) * hidden**-0.5)
    weights = body.state_dict() | {
        "fc.weight": torch.randn(hidden, len(TAPS) * hidden) * hidden**-0.5,
        "hidden_norm.weight": 1 + torch.randn(hidden) / 5,
        "markov_head.markov_w1.weight": torch.randn(vocab, RANK),
        "markov_head.markov_w2.weight": torch.randn(vocab, RANK) / 8,
        "confidence_head.proj.weight": torch.randn(1, hidden + RANK) / 4,
        "confidence_head.proj.bias": torch.ones(1),
    }
    nested = {"mask_token_id": MASK, "target_layer_ids": TAPS, "markov_rank": RANK, "markov_head_type": "vanilla"}
    config |= {"block_size": BLOCK, "num_target_layers": target.config.num_hidden_layers, "dflash_config": nested}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return Drafter(folder, config, body, weights)
