"""Held-out measurements, in float32. Losses are in nats per token."""

import torch
from torch import Tensor
from torch.nn import functional as F

from demo_training.attention import Policy, Probe, Selection
from demo_training.model import Model
from demo_training.recipe import Recipe

BATCH_TOKENS = 16_384
POLICIES: tuple[Policy, ...] = ("dense", "indexer", "random", "recent")


def evaluate(model: Model, stream: Tensor, length: int, recipe: Recipe) -> dict[str, object]:
    """Measure on consecutive windows of `length` tokens."""
    recall, agreement = _recall_and_agreement(model, stream, length, recipe)
    shape = model.shape
    owners = [layer for layer in range(shape.num_hidden_layers + 1) if shape.owns_indexer(layer)]
    return {
        "length": length,
        "loss_by_selection": {policy: text_loss(model, stream, length, policy) for policy in POLICIES},
        "attention_mass_recall_by_layer": dict(zip(owners, recall, strict=True)),
        "argmax_agreement_by_draft_step": agreement,
    }


@torch.no_grad()
def text_loss(model: Model, stream: Tensor, length: int, policy: Policy) -> float:
    model.eval()
    per_token = []
    for windows in _batches(stream, length):
        logits = model.lm_head(model(windows[:, :-1], Selection(policy)))
        per_token.append(F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none"))
    return round(torch.cat(per_token).mean().item(), 4)


@torch.no_grad()
def _recall_and_agreement(model: Model, stream: Tensor, length: int, recipe: Recipe) -> tuple[list[float], list[float]]:
    """Agreement follows the text: each draft step is given the true token before the one that it predicts."""
    model.eval()
    topk = model.shape.index_topk
    rows = torch.arange(topk, length, recipe.rows_per_probe, device=stream.device)  # Earlier rows keep every key.
    recall, agreement = [], []
    for windows in _batches(stream, length):
        tokens, selection = windows[:, :-1], Selection("indexer", rows)
        state = model(tokens, selection)
        choices = model.lm_head(state).argmax(-1)
        drafts = model.draft(tokens, state, selection, recipe.draft_steps)
        matches = [draft.argmax(-1) == choices[:, step:] for step, draft in enumerate(drafts, start=1)]
        agreement.append(torch.stack([match.float().mean(1) for match in matches], dim=1))
        recall.append(torch.stack([_selected_mass(probe, topk) for probe in selection.probes], dim=1))
    return _column_means(recall), _column_means(agreement)


def _batches(stream: Tensor, length: int) -> tuple[Tensor, ...]:
    return stream.long().unfold(0, length + 1, length).split(max(1, BATCH_TOKENS // length))


def _selected_mass(probe: Probe, topk: int) -> Tensor:
    """For each sequence, the share of dense attention that falls on the indexer's selection."""
    return probe.target().gather(-1, probe.scores.topk(topk).indices).sum(-1).mean(-1)


def _column_means(batches: list[Tensor]) -> list[float]:
    return [round(value, 4) for value in torch.cat(batches).mean(0).tolist()]
