"""The DSpark drafter: from an anchor token and masks, a state for each of the next tokens, in one pass.

Its layers' keys for earlier tokens come from the model's own layers, so it never runs over those tokens itself.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.cache.draft_cache import DraftCache
from dsa_runtime.config.shapes import DrafterShapes
from dsa_runtime.models.mlp import Mlp
from dsa_runtime.models.parts import Build, Head, Linear, Norm
from dsa_runtime.models.residual import Sum
from dsa_runtime.models.rope import frequencies
from dsa_runtime.ops.block import attend_block, store_context
from dsa_runtime.weights.checkpoint import DRAFTER


class Blocks(NamedTuple):
    """A pass has equally many rows for each request."""

    entries: Tensor
    lengths: Tensor  # of their contexts
    context: int  # none is longer


class Layer(nn.Module):
    def __init__(self, build: Build, own: DrafterShapes, number: int, turns: Tensor) -> None:
        super().__init__()
        name, hidden, weights = f"{DRAFTER}layers.{number}", build.shapes.hidden, build.weights
        self.queries, keys = own.heads * own.dim, own.key_heads * own.dim

        def matrices(**rows: int) -> list[tuple[str, int]]:
            return [(f"{name}.self_attn.{part}_proj.weight", count) for part, count in rows.items()]

        self.attention_entry = Norm(build, f"{name}.input_layernorm", hidden)
        self.query, self.key_value = (
            Linear(build, matrices(q=self.queries), hidden),
            Linear(build, matrices(k=keys, v=keys), hidden),
        )
        self.query_gain, self.key_gain = (weights.vector(f"{name}.self_attn.{p}_norm.weight", own.dim) for p in "qk")
        self.out = Linear(build, matrices(o=hidden), self.queries)
        self.mlp_entry = Norm(build, f"{name}.post_attention_layernorm", hidden)
        self.mlp = Mlp(build, f"{name}.mlp", own.width)
        self.rotation = own.eps, turns, own.rotary.amplitude
        self.window, self.causal = own.window if own.slides[number] else 2**30, own.causal[number]
        self.attend, self.store = build.pick(attend_block), build.pick(store_context)

    def write_keys(self, features: Tensor, batch: Batch, context: DraftCache) -> None:
        rows = batch.requests, batch.positions, batch.slots
        self.store(self.key_value(features), self.key_gain, *self.rotation, *context, *rows)

    def forward(self, share: Tensor, residual: Tensor, blocks: Blocks, context: DraftCache) -> tuple[Tensor, Tensor]:
        x, _, residual = self.attention_entry.of_sum(share, residual)
        own = self.query(x), self.key_value(x), self.query_gain, self.key_gain
        arguments = *own, *self.rotation, *context, *blocks, self.window, self.causal
        read = self.attend(*arguments)
        x, _, residual = self.mlp_entry.of_sum(self.out(read), residual)
        return self.mlp(x), residual


class DSpark(nn.Module):
    """It shares the model's embedding and head."""

    def __init__(self, build: Build, own: DrafterShapes, embedding: nn.Module) -> None:
        super().__init__()
        storage = replace(build.shapes.storage, quantization=None)
        build = replace(build, shapes=replace(build.shapes, storage=storage, eps=own.eps))
        self.hidden, weights = build.shapes.hidden, build.weights
        self.embedding, self.mask_token, self.logprob_weight = embedding, own.mask_token, own.logprob_weight
        turns = weights.ledger.empty("weights", (own.dim // 2,), torch.float32)
        turns.copy_(frequencies(own.dim, own.rotary.theta, own.rotary.yarn))
        self.projection = Linear(build, [(f"{DRAFTER}fc.weight", self.hidden)], len(own.taps) * self.hidden)
        self.feature_norm = Norm(build, f"{DRAFTER}hidden_norm", self.hidden)
        self.layers = nn.ModuleList(Layer(build, own, number, turns) for number in range(len(own.slides)))
        self.residual = Sum(build, f"{DRAFTER}norm")
        # Every rank has the whole Markov head, which saves a collective for each draft.
        self.codes, spread = (
            weights.plain([(f"{DRAFTER}markov_head.markov_w{n}.weight", own.vocab)], own.rank) for n in (1, 2)
        )
        self.markov = Head(build, spread)
        self.confidence = weights.small([f"{DRAFTER}confidence_head.proj.weight"], (1, self.hidden + own.rank))
        self.confidence_bias = weights.vector(f"{DRAFTER}confidence_head.proj.bias", 1)
        self.temperatures = weights.ledger.empty("weights", (own.block,), torch.float32)
        self.temperatures.copy_(torch.tensor(own.temperatures or [1.0] * own.block))

    def write_keys(self, states: Tensor, batch: Batch, contexts: list[DraftCache]) -> None:
        """`states` are the decoder's, with its tapped layers' after the final ones."""
        features, _ = self.feature_norm(self.projection(states[:, self.hidden :].contiguous()))
        for layer, context in zip(self.layers, contexts, strict=True):
            assert isinstance(layer, Layer)
            layer.write_keys(features, batch, context)

    def forward(self, anchors: Tensor, size: int, blocks: Blocks, contexts: list[DraftCache]) -> Tensor:
        """Normalized states [requests, size, hidden]."""
        share = self.embedding(nn.functional.pad(anchors[:, None], (0, size - 1), value=self.mask_token).flatten())
        residual = self.residual.begin(share)
        for layer, context in zip(self.layers, contexts, strict=True):
            share, residual = layer(share, residual, blocks, context)
        return self.residual.end(share, residual).hidden.unflatten(0, (-1, size))

    def corrected(self, logits: Tensor, previous: Tensor) -> Tensor:
        """One draft's logits, now that the token before it is known."""
        return self.markov(self.codes[previous]).add_(logits)

    def confidences(self, states: Tensor, previous: Tensor, logprobs: list[Tensor]) -> Tensor:
        """Each draft's chance of acceptance if those before it are accepted: [requests, drafts], as `previous`.

        With a `logprob_weight` it needs each position's `logprobs` of its drafts, which the head never sees.
        """
        logits = (torch.cat([states, self.codes[previous]], dim=2) * self.confidence).sum(2) + self.confidence_bias
        logits /= self.temperatures[: logits.shape[1]]
        if not self.logprob_weight:
            return logits.sigmoid()
        return nn.functional.logsigmoid(logits).lerp(torch.stack(logprobs, dim=1), self.logprob_weight).exp()
