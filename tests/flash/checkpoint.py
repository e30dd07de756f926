"""A small GLM-5.3-Flash that transformers wrote, with an MTP layer made of transformers' modules."""

import sys
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.checkpoints import Checkpoint, add_shard, read_tensors

with pytest.MonkeyPatch.context() as patch:  # the oracle keeps to its own torch code, since our prefill uses fla-core
    patch.setitem(sys.modules, "fla", None)
    from transformers.models.glm5_next import modeling_glm5_next as modeling

LAYERS = 4
KDA = "linear_attention"
DSA = "deepseek_sparse_attention"
TEXT = {
    "vocab_size": 211,
    "hidden_size": 72,
    "intermediate_size": 100,
    "moe_intermediate_size": 56,
    "num_hidden_layers": LAYERS,
    "layer_types": [KDA, DSA, KDA, DSA],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "q_lora_rank": 40,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 20,
    "v_head_dim": 28,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "index_head_dim": 32,
    "index_topk": 16,
    "index_kpool": 4,
    "linear_num_heads": 4,
    "linear_head_dim": 16,
    "swiglu_limit": 0.6,  # about one deviation of what it clamps
    "max_position_embeddings": 1000,
    "initializer_range": 0.08,
    "pad_token_id": None,
}
# The widths that the kernels take.
TUNED = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "n_routed_experts": 2,
    "kv_lora_rank": 512,
    "index_head_dim": 128,
    "linear_head_dim": 128,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "initializer_range": 0.03,
    "index_topk": 64,
}
VISION = {
    "depth": 1,
    "hidden_size": 32,
    "num_heads": 2,
    "intermediate_size": 32,
    "out_hidden_size": 72,
    "projection_intermediate_size": 32,
}


def randomize(module):
    """Constant initial values would hide mistakes."""
    for name, tensor in module.state_dict().items():
        if tensor.ndim == 1 or name.endswith(("_ape", "conv1d.weight")):
            tensor += 0.4 * torch.randn_like(tensor)
        elif name.endswith(("compress_gate", ".fn")):
            tensor.normal_(0, 0.1)
    return module.eval()


class MtpOracle(torch.nn.Module):
    """The published formulas, with ordinary residuals and no cache: a draft is one more row."""

    def __init__(self, config):
        super().__init__()
        self.self_attn = modeling.Glm5NextTextAttention(config, 1)
        self.mlp = modeling.Glm5NextTextMoE(config)
        self.eh_proj = torch.nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        for name in ("enorm", "hnorm", "input_layernorm", "post_attention_layernorm", "norm"):
            self.add_module(name, modeling.Glm5NextTextRMSNorm(config.hidden_size, config.rms_norm_eps))
        for parameter in self.parameters():
            if parameter.ndim > 1:
                parameter.data.normal_(0, 0.08)
        randomize(self)

    def stored(self):
        tensors = {name: tensor.clone() for name, tensor in self.state_dict().items()}
        tensors["shared_head.norm.weight"] = tensors.pop("norm.weight")
        stacks = *tensors.pop("mlp.experts.gate_up_proj").chunk(2, dim=1), tensors.pop("mlp.experts.down_proj")
        for part, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"mlp.experts.{n}.{part}_proj.weight": matrix.clone() for n, matrix in enumerate(stack)}
        return {f"model.language_model.layers.{LAYERS}.{name}": tensor for name, tensor in tensors.items()}

    @torch.no_grad()
    def logits(self, model, text, drafts, shares):
        def merge(tokens, states):
            embedded = model.model.language_model.embed_tokens(torch.tensor([tokens]))
            return self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(states)], dim=2))

        def share(module, arguments, selection):
            selection[0, len(text) - 1 :] = selection[0, len(text) - 2]

        def mask(length):
            """Its form differs between releases, so it is taken from the model."""
            decoder, seen = model.model.language_model, []
            with decoder.layers[1].self_attn.register_forward_pre_hook(
                lambda *call: seen.append(call[2]), with_kwargs=True
            ):
                decoder(torch.zeros(1, length, dtype=torch.long), use_cache=False)
            return seen[0]["attention_mask"]

        rows = merge(text[1:], model.model.language_model(torch.tensor([text[:-1]]), use_cache=False).last_hidden_state)
        with self.self_attn.indexer.register_forward_hook(share if shares else lambda *_: None):
            for token in (*drafts, None):
                x = rows + self.self_attn(self.input_layernorm(rows), mask(rows.shape[1]))[0]
                state = self.norm(x + self.mlp(self.post_attention_layernorm(x)))[:, -1:]
                if token is not None:
                    rows = torch.cat([rows, merge([token], state)], dim=1)
        return F.linear(state, model.lm_head.weight)[0, 0]


@dataclass(frozen=True)
class Flash(Checkpoint):
    mtp: MtpOracle


def write_flash(folder, **changes):
    torch.manual_seed(0)
    config = transformers.Glm5NextConfig(text_config=TEXT | changes, vision_config=VISION)
    model = randomize(transformers.Glm5NextForConditionalGeneration(config))
    model.save_pretrained(folder, max_shard_size="500KB")
    mtp = MtpOracle(model.config.text_config)
    add_shard(folder, mtp.stored())
    return Flash(folder, model, read_tensors(folder), mtp)
