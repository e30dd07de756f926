"""Held-out Python for the embedded model."""

import torch

from demo_training.corpus import held_out_texts
from dsa_runtime import SamplingParams
from dsa_runtime.ops.exact_topk import best_positions
from tests.stepping import prefill, step


def held_out_prompts(engine, count, length):
    """Windows spread evenly through the held-out modules."""
    tokens = torch.tensor(engine._core.inputs.tokenizer.encode("".join(held_out_texts())))
    return tokens.unfold(0, length, (len(tokens) - length) // count)[:count].tolist()


def before_a_loop(tokens, span=8):
    """The tokens before the first run of `span` that has already occurred among them."""
    runs = [tuple(tokens[start : start + span]) for start in range(len(tokens) - span + 1)]
    return tokens[: next((start for start, run in enumerate(runs) if run in runs[:start]), len(tokens))]


def tokens_per_round(engine, prompts, length, at_once=None):
    """Greedy, on held-out Python. A loop is easy to draft, so each request is run again, up to where its own begins."""
    prompts = held_out_prompts(engine, prompts, length)
    whole = engine.generate(prompts, SamplingParams(max_tokens=64))
    params, size = [SamplingParams(max_tokens=len(before_a_loop(o.token_ids))) for o in whole], at_once or len(prompts)
    parts = (slice(first, first + size) for first in range(0, len(prompts), size))
    outputs = [output for part in parts for output in engine.generate(prompts[part], params[part])]
    return sum(len(output.token_ids) - 1 for output in outputs) / sum(output.rounds for output in outputs)


def mixed_requests(engine, count, length, rounds):
    """Drafts accepted for each request and round, with all requests in every round. Every other one samples."""
    prompts, longest = held_out_prompts(engine, count, length), 8 * rounds + 20
    params = [SamplingParams(max_tokens=longest, temperature=n % 2, seed=n, ignore_eos=True) for n in range(count)]
    generations = list(map(engine.submit, prompts, params))
    prefill(engine, generations)
    for _ in range(rounds + 1):  # the last is still in flight
        step(engine)
    assert engine._core.scheduler.stats.rounds_by_tokens.total() == count * rounds
    return engine.stats()["tokens_per_round"] - 1


def held_out_loss(engine, windows, length):
    """Nats per token."""
    prompts = held_out_prompts(engine, windows, length)
    outputs = engine.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=True))
    return -torch.tensor([output.prompt_logprobs for output in outputs]).mean().item()


def pick_keys_at_random(monkeypatch):
    """Affects the reference path only."""
    monkeypatch.setattr(
        "dsa_runtime.ops.selection.best_positions", lambda scores, *rest: best_positions(torch.rand_like(scores), *rest)
    )
