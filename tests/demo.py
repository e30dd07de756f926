"""Held-out Python for the embedded model."""

import torch

from demo_training.corpus import held_out_texts
from dsa_runtime import SamplingParams
from dsa_runtime.ops.exact_topk import best_positions


def held_out_loss(engine, windows, length):
    """Nats per token, over windows spread evenly through the held-out modules."""
    tokens = torch.tensor(engine._setup.intake.tokenizer.encode("".join(held_out_texts())))
    prompts = tokens.unfold(0, length, (len(tokens) - length) // windows)[:windows].tolist()
    outputs = engine.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=True))
    return -torch.tensor([output.prompt_logprobs for output in outputs]).mean().item()


def pick_keys_at_random(monkeypatch):
    """Affects the reference path only."""
    monkeypatch.setattr(
        "dsa_runtime.ops.select.best_positions", lambda scores, *rest: best_positions(torch.rand_like(scores), *rest)
    )
