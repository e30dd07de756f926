"""Compares two engines piece by piece, on the same inputs.

End to end, FP8 roundings and flipped routes grow with depth until they would hide a real fault.
"""

from collections import defaultdict, deque
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from unittest.mock import patch

import torch

from dsa_runtime.models.attention import Attention
from dsa_runtime.models.indexer import Indexer
from dsa_runtime.models.mlp import Moe
from dsa_runtime.models.parts import Linear
from dsa_runtime.models.pooled import PooledIndexer


def _pieces(engine):
    modules = engine._core.runner.model.layers.named_modules()
    return [(name, module) for name, module in modules if isinstance(module, Linear | Indexer | PooledIndexer | Moe)]


def _fp8_attentions(engine):
    """Those whose `o_proj` is called with an input that is already rounded to FP8, and so is not hooked as a piece."""
    modules = engine._core.runner.model.layers.named_modules()
    attentions = [(name, module) for name, module in modules if isinstance(module, Attention)]
    return [(name, module) for name, module in attentions if module.out.operand.takes_fp8]


def _hook_attention_outputs(engine, hooks, hook):
    """`hook(name, latents)` sees each output before its rounding to FP8, and returns the one to go on with."""

    def hooked(name, project):
        return lambda latents, weight: project(hook(name, latents), weight)

    for name, module in _fp8_attentions(engine):
        hooks.enter_context(patch.object(module, "per_head_fp8", hooked(name, module.per_head_fp8)))


@contextmanager
def recorded(engine):
    """Yields a dict that fills with the batches, and with each piece's inputs and outputs."""
    calls = defaultdict(deque)

    def note_batch(model, arguments):
        calls["batches"].append(deepcopy(arguments[0]))

    def recorder(name):
        return lambda module, arguments, output: calls[name].append((arguments[:3], output))

    def record_latents(name, latents):
        calls[name].append(latents)
        return latents

    with ExitStack() as hooks:
        _hook_attention_outputs(engine, hooks, record_latents)
        hooks.enter_context(engine._core.runner.model.register_forward_pre_hook(note_batch))
        for name, module in _pieces(engine):
            hooks.enter_context(module.register_forward_hook(recorder(name)))
        yield calls


def assert_replays(engine, calls):
    """Run the batches again, and at each piece compare with the record, then go on from the record."""
    worst = defaultdict(float)

    def note(kind, found, expected):
        found, expected = found[batch.slots >= 0], expected[batch.slots >= 0]  # padding's values mean nothing
        if kind == "Indexer":
            found, expected = _by_row(found), _by_row(expected)
            error = 1 - torch.isin(found, expected).sum() / max(len(found), len(expected))
        else:
            errors = (found.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1).clamp_min(1e-9)
            # The worst row, but for experts, where a near-tie may flip a route.
            error = errors.quantile(0.99 if kind == "Moe" else 1.0, interpolation="lower")
        worst[kind] = max(worst[kind], error.nan_to_num(1).item())

    def replace_latents(name, expected):
        found = calls[name].popleft()
        note("Attention", found.flatten(1), expected.flatten(1))
        return found

    with ExitStack() as hooks:
        _hook_attention_outputs(engine, hooks, replace_latents)
        for name, module in _pieces(engine):

            def before(module, arguments, record=calls[name]):
                note("between pieces", record[0][0][0], arguments[0])
                return *record[0][0], *arguments[3:]

            def after(module, arguments, expected, record=calls[name]):
                _, found = record.popleft()
                note(type(module).__name__.removeprefix("Pooled"), found, expected)
                return found

            hooks.enter_context(module.register_forward_pre_hook(before))
            hooks.enter_context(module.register_forward_hook(after))
        for state in engine._core.runner.kv_cache.states():
            state.live.zero_()
        for batch in calls["batches"]:
            engine._core.runner.model(batch, engine._core.runner.kv_cache)
    print(dict(worst))
    if _fp8_attentions(engine):
        assert worst.pop("Attention") < 0.02
    assert worst.keys() == {"Linear", "between pieces", "Moe", "Indexer"}
    assert worst["Linear"] < 0.004  # one BF16 step
    assert worst["between pieces"] < 0.02  # norms, RoPE, cache writes, attention and the recurrence
    assert worst["Moe"] < 0.027  # one rounding to FP8, which the experts have inside them
    assert worst["Indexer"] < 0.03  # the share of keys that differ


def _by_row(selection):
    return (selection + (torch.arange(len(selection), device=selection.device)[:, None] << 32))[selection >= 0]
