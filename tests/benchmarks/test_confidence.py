"""How good the embedded drafter and its confidences are, in float32. It needs no GPU."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.speculation.dspark.policy import ConfidencePolicy
from tests.demo import before_a_loop, held_out_prompts, mixed_requests, tokens_per_round

BINS = 10
LENGTHS = 96, 128, 160, 192, 224, 256  # of the prompts; each gives a batch of other texts


def demo(*overrides):
    return Engine.from_overrides(["model.dtype=float32", "cache.tokens=65536", *overrides])


def test_yield(tabulate):
    for spec in ("spec=mtp", "spec=dspark spec.windows=full"):
        with demo(*spec.split()) as engine:
            row = {"Drafter": engine.stats()["path"]["spec"]}
            row["Tokens a round"] = f"{tokens_per_round(engine, 64, 512, at_once=1):.2f}"
        tabulate("Greedy yield on 64 held-out prompts, one at a time", row)


@pytest.mark.parametrize("requests", [32, 64])
def test_windows(tabulate, requests):
    accepted = {}
    for name, overrides in (("full", []), ("equal", ["spec.rows=4"]), ("confidence", ["spec.rows=4"])):
        accepted[name], sizes = np.empty(len(LENGTHS)), 0
        for n, length in enumerate(LENGTHS):
            with demo("spec=dspark", f"spec.windows={name}", *overrides) as engine:
                accepted[name][n] = mixed_requests(engine, requests, length, rounds=12)
                sizes = np.add(sizes, engine.stats()["windows"]["rounds_by_rows"])
        row = {"Windows": name, "Rows a request": np.average(range(1, 1 + len(sizes)), weights=sizes).round(2)}
        row |= {"Drafts accepted a round": f"{accepted[name].mean():.2f}", "Over equal": "", "By batch": ""}
        if name == "confidence":
            row["Over equal"] = f"{accepted[name].sum() / accepted['equal'].sum() - 1:+.1%}"
            row["By batch"] = ", ".join(f"{ratio - 1:+.0%}" for ratio in accepted[name] / accepted["equal"])
        tabulate(f"Batches of {requests} requests, half greedy and half at temperature 1", row)


def forecasts(engine, monkeypatch, temperature):
    """Each draft's predicted survival, and whether it was accepted, but for those past a request's end."""
    prompts = held_out_prompts(engine, 64, 256)
    params = [SamplingParams(max_tokens=72, temperature=temperature, seed=n, ignore_eos=True) for n in range(64)]
    lengths = [len(before_a_loop(output.token_ids)) for output in engine.generate(prompts, params)]
    observe = ConfidencePolicy.observe
    pairs = []

    def watched(policy, step, output, unfinished):
        if output.forecast is not None:
            for chances, tokens in zip(output.forecast.survival, output.decoded, strict=True):
                pairs.extend((chance, ahead < len(tokens)) for ahead, chance in enumerate(chances, 1) if chance)
        observe(policy, step, output, unfinished)

    with monkeypatch.context() as patch:
        patch.setattr(ConfidencePolicy, "observe", watched)
        engine.generate(prompts, [replace(each, max_tokens=n) for each, n in zip(params, lengths, strict=True)])
    return np.array(pairs).T


def test_reliability(tabulate, monkeypatch, request):
    figure = Figure(figsize=(4.6, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="darkgrey", linewidth=0.8)
    with demo("spec=dspark", "spec.windows=full") as engine:
        for temperature in (0, 0.3, 0.8):
            predicted, accepted = forecasts(engine, monkeypatch, temperature)
            bins = np.minimum(predicted * BINS, BINS - 1).astype(int)
            counts = np.bincount(bins)
            x, y = (np.bincount(bins, values) / counts for values in (predicted, accepted))
            axes.plot(x, y, "o-", label=f"temperature {temperature}")
            row = {"Temperature": temperature, "Drafts": f"{len(bins):,}", "Predicted": f"{predicted.mean():.3f}"}
            row |= {
                "Accepted": f"{accepted.mean():.3f}",
                "Mean gap in a bin": f"{np.average(abs(x - y), weights=counts):.3f}",
            }
            tabulate("Predicted survival against acceptance", row)
    axes.set(xlabel="predicted survival", ylabel="share accepted", xlim=(0, 1), ylim=(0, 1))
    axes.legend()
    if path := request.config.getoption("table"):
        figure.savefig(path.with_suffix(".svg"), metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
