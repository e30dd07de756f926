"""The DSpark drafter: from an anchor token and masks, a state for each of the next tokens, in one pass.

The draft cache, which holds its layers' keys and values for earlier tokens, is computed from the outputs of the model's
own layers. So the drafter never runs over those tokens itself.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.config.dspark import DrafterShapes
from dsa_runtime.config.layers import DenseMlpSpec
from dsa_runtime.kernels import arguments
from dsa_runtime.kernels.arguments import DraftBlocks, DraftCache
from dsa_runtime.models.mlp import Mlp
from dsa_runtime.models.parts import Build, Head, Linear, Norm
from dsa_runtime.models.residual import PlainEnds
from dsa_runtime.models.rope import frequencies
from dsa_runtime.ops.draft_attention import attend_block, store_context
from dsa_runtime.weights.dspark import DRAFTER

NO_SLIDING_WINDOW = 2**30  # longer than any context


class DraftLayer(nn.Module):
    """Grouped-query attention over the draft cache and the draft block itself, then a dense MLP."""

    def __init__(self, build: Build, drafter: DrafterShapes, number: int, rope_frequencies: Tensor) -> None:
        super().__init__()
        hidden = build.shapes.hidden
        name = f"{DRAFTER}layers.{number}"
        attention = f"{name}.self_attn"
        query_width = drafter.heads * drafter.dim
        key_width = drafter.key_heads * drafter.dim
        self.rotation = arguments.HeadRotation(drafter.eps, rope_frequencies, drafter.rotary.amplitude)
        self.sliding_window = drafter.window if drafter.slides[number] else NO_SLIDING_WINDOW
        self.causal = drafter.causal[number]

        self.attention_norm = Norm(build, f"{name}.input_layernorm", hidden, drafter.eps)
        self.query = Linear(build, [(f"{attention}.q_proj.weight", query_width)], hidden)
        key_value = [(f"{attention}.k_proj.weight", key_width), (f"{attention}.v_proj.weight", key_width)]
        self.key_value = Linear(build, key_value, hidden)
        self.query_gain = build.weights.vector(f"{attention}.q_norm.weight", drafter.dim)
        self.key_gain = build.weights.vector(f"{attention}.k_norm.weight", drafter.dim)
        self.out = Linear(build, [(f"{attention}.o_proj.weight", hidden)], query_width)
        self.mlp_norm = Norm(build, f"{name}.post_attention_layernorm", hidden, drafter.eps)
        self.mlp = Mlp(build, DenseMlpSpec(drafter.width), f"{name}.mlp")

        self.attend = build.pick(attend_block)
        self.store = build.pick(store_context)

    def write_keys(self, features: Tensor, batch: Batch, draft_cache: DraftCache) -> None:
        key_values = self.key_value(features)
        self.store(key_values, self.key_gain, self.rotation, draft_cache, batch.requests, batch.positions, batch.slots)

    def forward(
        self, share: Tensor, residual: Tensor, blocks: DraftBlocks, draft_cache: DraftCache
    ) -> tuple[Tensor, Tensor]:
        """From the share of the layer before and the residual, this layer's."""
        x, _, residual = self.attention_norm.of_sum(share, residual)
        attended = self.attend(
            self.query(x),
            self.key_value(x),
            self.query_gain,
            self.key_gain,
            self.rotation,
            draft_cache,
            blocks,
            self.sliding_window,
            self.causal,
        )
        x, _, residual = self.mlp_norm.of_sum(self.out(attended), residual)
        return self.mlp(x), residual


class DSpark(nn.Module):
    """The drafter's layers, its Markov head and its confidence head. It shares the model's embedding and head."""

    def __init__(self, build: Build, drafter: DrafterShapes, embedding: nn.Module) -> None:
        super().__init__()
        weights = build.weights
        hidden = build.shapes.hidden
        self.hidden = hidden
        self.embedding = embedding
        self.mask_token = drafter.mask_token
        self.first_draft_row = drafter.first_draft_row
        self.logprob_weight = drafter.logprob_weight

        rope_frequencies = weights.ledger.empty("weights", (drafter.dim // 2,), torch.float32)
        rope_frequencies.copy_(frequencies(drafter.dim, drafter.rotary.theta, drafter.rotary.yarn))
        self.projection = Linear(build, [(f"{DRAFTER}fc.weight", hidden)], len(drafter.taps) * hidden)
        self.feature_norm = Norm(build, f"{DRAFTER}hidden_norm", hidden, drafter.eps)
        numbers = range(len(drafter.slides))
        self.layers = nn.ModuleList(DraftLayer(build, drafter, number, rope_frequencies) for number in numbers)
        self.residual = PlainEnds(build, f"{DRAFTER}norm", drafter.eps)

        # The Markov head is a low-rank table of which token follows which. Every rank has the whole of it, which saves
        # a collective for each draft.
        markov = f"{DRAFTER}markov_head"
        self.markov_embedding = weights.plain([(f"{markov}.markov_w1.weight", drafter.vocab)], drafter.rank)
        self.markov_head = Head(build, weights.plain([(f"{markov}.markov_w2.weight", drafter.vocab)], drafter.rank))

        self.confidence = weights.small([f"{DRAFTER}confidence_head.proj.weight"], (1, hidden + drafter.rank))
        self.confidence_bias = weights.vector(f"{DRAFTER}confidence_head.proj.bias", 1)
        self.temperatures = weights.ledger.empty("weights", (drafter.block,), torch.float32)
        self.temperatures.copy_(torch.tensor(drafter.temperatures or [1.0] * drafter.block))

    def write_keys(self, states: Tensor, batch: Batch, draft_caches: list[DraftCache]) -> None:
        """Add the batch's rows to the draft cache. `states` are the decoder's, with its tapped layers' outputs."""
        tapped = states[:, self.hidden :].contiguous()
        features, _ = self.feature_norm(self.projection(tapped))
        for layer, draft_cache in zip(self.layers, draft_caches, strict=True):
            assert isinstance(layer, DraftLayer)
            layer.write_keys(features, batch, draft_cache)

    def forward(self, anchors: Tensor, drafts: int, blocks: DraftBlocks, draft_caches: list[DraftCache]) -> Tensor:
        """Normalized states [requests, drafts, hidden], from draft blocks of an anchor token and masks."""
        size = self.first_draft_row + drafts
        tokens = F.pad(anchors[:, None], (0, size - 1), value=self.mask_token)
        share = self.embedding(tokens.flatten())
        residual = self.residual.begin(share)
        for layer, draft_cache in zip(self.layers, draft_caches, strict=True):
            share, residual = layer(share, residual, blocks, draft_cache)
        states = self.residual.end(share, residual).hidden.unflatten(0, (-1, size))
        return states[:, self.first_draft_row :]

    def corrected(self, logits: Tensor, previous: Tensor) -> Tensor:
        """One draft's logits, now that the token before it is known."""
        return self.markov_head(self.markov_embedding[previous]).add_(logits)

    def confidences(self, states: Tensor, previous: Tensor, logprobs: list[Tensor]) -> Tensor:
        """Each draft's chance of acceptance if those before it are accepted: [requests, drafts], as `previous`.

        With a `logprob_weight` it needs each position's `logprobs` of its drafts, which the head never sees.
        """
        features = torch.cat([states, self.markov_embedding[previous]], dim=2)
        logits = (features * self.confidence).sum(2) + self.confidence_bias
        logits /= self.temperatures[: logits.shape[1]]
        if not self.logprob_weight:
            return logits.sigmoid()
        return F.logsigmoid(logits).lerp(torch.stack(logprobs, dim=1), self.logprob_weight).exp()
