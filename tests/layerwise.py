"""Compares two engines layer by layer, on the same inputs.

End to end, FP8 roundings and flipped routes grow with depth until they would hide a real fault.
"""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from copy import deepcopy

import torch

from dsa_runtime.cache.pools import Pools


@contextmanager
def recorded(engine):
    """Yields a list that fills with (name, arguments, output) for every attention and MLP that runs."""
    calls = []

    def recorder(name):
        def hook(module, arguments, output):
            calls.append((name, [Pools if isinstance(x, Pools) else deepcopy(x) for x in arguments], deepcopy(output)))

        return hook

    with ExitStack() as hooks:
        for name, module in engine._runner.model.named_modules():
            if name.endswith((".attention", ".mlp")):
                hooks.enter_context(module.register_forward_hook(recorder(name)))
        yield calls


def replay(engine, calls):
    """The worst figures of any call. Attention uses the recorded selection, which is judged on its own."""
    worst, runner = defaultdict(float), engine._runner

    def note(kind, value):
        worst[kind] = max(worst[kind], value.nan_to_num(1).item())

    for name, arguments, output in calls:
        module, arguments = runner.model.get_submodule(name), [runner.pools if x is Pools else x for x in arguments]
        if name.endswith(".mlp"):
            expected = module(*arguments)
        else:
            output, selection = output

            def overrule(module, arguments, own, selection=selection):
                ours, theirs = _by_row(selection), _by_row(own)
                note("keys that differ", 1 - torch.isin(ours, theirs).sum() / max(len(ours), len(theirs)))
                return selection

            with ExitStack() as hooks:
                if module.indexer is not None:
                    hooks.enter_context(module.indexer.register_forward_hook(overrule))
                expected, _ = module(*arguments)
        errors = (output.float() - expected.float()).norm(dim=1) / expected.float().norm(dim=1).clamp_min(1e-9)
        note(name.rpartition(".")[2], errors.quantile(0.99, interpolation="lower"))  # a route may flip on a near-tie
    return dict(worst)


def _by_row(selection):
    return (selection + (torch.arange(len(selection), device=selection.device)[:, None] << 32))[selection >= 0]


def assert_close(worst):
    # Rounding one operand to FP8 costs 0.027, and both modules do so at least twice.
    assert worst["attention"] < 0.04 and worst["mlp"] < 0.04
    assert worst["keys that differ"] < 0.03
