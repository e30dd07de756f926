import hashlib
import json
import os
from html.parser import HTMLParser

import numpy as np
import pytest

from dsa_runtime import DsaError
from dsa_runtime.config.compose import compose, parse
from dsa_runtime.tools.ab import command
from dsa_runtime.tools.ab.arms import compose_arms, rollback
from dsa_runtime.tools.ab.outputs import judge_outputs, repeats_itself
from dsa_runtime.tools.ab.process import in_fresh_process
from dsa_runtime.tools.ab.statistics import at_equal_acceptance, compare
from dsa_runtime.tools.ab.trial import run_trial
from dsa_runtime.tools.corpus import documents

HOSTILE = "<script>alert(1)</script></pre> & {{ 7 * 7 }}\n" + "x = 1\n" * 40


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def ab(run_json, checkpoint, monkeypatch):
    """The real command on a small model, but in this process and with planted timings: `slowdown` is b's."""

    def run(*arguments, slowdown=1.0, noise=0.002, stop=None):
        chance, done, order = np.random.default_rng(0), {}, []

        def fake(function, settings, *rest):
            if function is not run_trial:
                return function(settings, *rest)
            if (key := json.dumps(settings)) not in done:
                done[key] = function(settings, *rest)
            if stop and len(order) == stop[0]:
                raise stop[1]
            order.append(arm := list(done).index(key))
            time = slowdown**arm * np.exp(noise * chance.normal())
            timed = dict.fromkeys(("ttft_p50", "ttft_p95", "itl_p50", "itl_p95"), time) | {"throughput": 1 / time}
            return done[key] | {"cells": {name: cell | timed for name, cell in done[key]["cells"].items()}}

        monkeypatch.setattr(command, "in_fresh_process", fake)
        code, found = run_json("ab", "ab=quick", f"model.path={checkpoint().folder}", "device=cpu", *arguments)
        assert order == [0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0][: len(order)]
        return code, [reason.split(":")[0] for reason in found["reasons"]], found

    return run


def test_an_equal_arm_is_promoted(ab):
    code, _, found = ab("--b", "indexer.shortcut=false", "thresholds=exact")
    assert (code, found["verdict"], found["rollback"]) == (0, "promote", ["indexer.shortcut=true"])
    assert found["difference"] == {"indexer.shortcut": {"a": True, "b": False}}
    assert not any(row["differs"] for row in found["speed"])


def test_a_faster_arm_with_other_text_is_rejected(ab):
    code, reasons, found = ab("--b", "model.layers=1", slowdown=0.5)
    assert (code, reasons[0]) == (4, "tokens") and "throughput" not in reasons
    assert all(row["differs"] and row["change"] > 0.9 for row in found["speed"] if row["metric"] == "throughput")


def test_a_slower_arm_is_rejected(ab):
    assert ab("--b", "indexer.fused=false", slowdown=1.06)[:2] == (4, ["throughput"])


def test_a_loss_of_capacity_is_rejected(ab):
    assert ab("--a", "cache.tokens=256", "--b", "cache.tokens=192")[:2] == (4, ["capacity"])


def test_a_larger_pool_is_no_growth_in_memory(ab):
    assert ab("--b", "cache.tokens=960")[0] == 0


@pytest.mark.slow
def test_too_little_evidence_is_held(ab):
    assert ab("--b", "indexer.fused=false", noise=0.2)[:2] == (3, ["throughput", "first token p95", "inter-token p95"])
    assert ab("--b", "indexer.fused=false", "ab.pairs=4", noise=0)[:2] == (3, ["pairs"])


def test_an_interrupted_run_keeps_its_trials(ab, tmp_path):
    code, _, found = ab("--b", "indexer.fused=false", "--out", tmp_path, stop=(5, KeyboardInterrupt))
    assert (code, found["verdict"], found["pairs"]) == (130, "hold", 2)
    kept = [json.loads(line) for line in (tmp_path / "ab.trials.jsonl").read_text().splitlines()]
    assert [(trial["format"], trial["arm"]) for trial in kept] == [(1, arm) for arm in "abbaa"]
    assert "interrupted" in Page(tmp_path / "ab.html").text


def test_a_candidate_that_dies_is_rejected(ab):
    assert ab("--b", "indexer.fused=false", stop=(1, DsaError("lost")))[:2] == (4, ["run"])


@pytest.mark.slow
def test_real_processes_and_a_prompt_that_holds_a_script(run_command, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": HOSTILE}))
    small = "ab=quick", "ab.pairs=2", "ab.new_tokens=2", "model.layers=1", "spec=none", "device=cpu"
    code, out, err = run_command(
        "ab", *small, "--b", "indexer.fused=false", "--input", tmp_path / "in.jsonl", "--out", tmp_path
    )
    assert (
        code == 3
        and "5 of 5 outputs are the same" in out
        and "well past index_topk" in out
        and "trial    4 of 4" in err
    )
    page = Page(tmp_path / "ab.html")
    assert HOSTILE in page.text and "indexer.fused=true" in page.text
    assert "svg" in page.tags and page.tags.isdisjoint({"script", "link", "img"})
    assert len({os.getpid(), in_fresh_process(os.getpid), in_fresh_process(os.getpid)}) == 3
    with pytest.raises(DsaError, match="ended with status 9"):
        in_fresh_process(os._exit, 9)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--a spec=auto --b spec=mtp --b spec.steps=3", "resolve alike"),
        (
            "--b model.dtype=float32 --b kernels=reference --b graphs.enabled=false --b cache.tokens=32768",
            "resolve alike",
        ),
        ("--b sampling.temperature=1", "sampling.temperature belongs to the test"),
        ("--b cache.token=1", "--b: cache.token is not a setting"),
        ("--b spec=none ab.pairs=1", "error: ab.pairs must be"),
        ("--a model.layers=9", "--a: model.layers is 9"),
        ("--b spec=none thresholds=lax", "thresholds must be default or exact"),
    ],
)
def test_a_mistake(run_command, monkeypatch, arguments, cause):
    monkeypatch.setattr(command, "in_fresh_process", lambda function, *rest: function(*rest))
    code, out, err = run_command("ab", "device=cpu", *arguments.split())
    assert (code, out) == (2, "") and cause in err


@pytest.mark.parametrize("path", ["null", "/models/a-1.2", "'/a b/(c),d'", r"'it\'s'", r"'a\b\\'", "'1.10'", "'true'"])
def test_the_rollback_undoes_the_candidate(path):
    control = [f"model.path={path}", "spec=tree"]
    candidate = ["model.path=x", "spec=mtp", "spec.steps=2", "model=glm-5.2"]
    arms = compose_arms([], {"a": control, "b": candidate}, None)
    assert parse(compose([*candidate, *rollback(arms)])) == arms["a"]


def output(tokens, second=-9.0, shift=0.0, reason="length"):
    """Each token has a logprob of -1, and the other of the tokens 1 and 2 has `second`."""
    tops = [[(token, -1 + shift), (3 - token, second)] for token in tokens]
    given = {"token_ids": tokens, "logprobs": [top[0][1] for top in tops], "top_logprobs": tops}
    return given | {"finish_reason": reason, "prompt": None, "text": None}


@pytest.mark.parametrize(
    ("a", "b", "failing"),
    [
        (output([5, 1], -1.1), output([5, 2], -1.2), []),
        (output([5, 1], -1.1), output([5, 2], -1.3), ["tokens"]),
        (output([5, 1], -1.1), output([5, 7], -1.1), ["tokens"]),
        (output([5, 1]), output([5, 1], shift=0.06), ["logprob drift"]),
        (output([5, 1], reason="stop"), output([5, 1]), ["finish reasons"]),
        (output([1, *range(5, 14)], -1.1), output([2] * 10, -1.1), ["new repetition"]),
    ],
)
def test_the_output_gates(a, b, failing):
    gates, _ = judge_outputs(["one"], [a], [b], parse({}).thresholds)
    assert [gate.name for gate in gates if gate.status == "fail"] == failing


def test_what_counts_as_repetition():
    assert repeats_itself([*range(60), *[1, 2, 3] * 10]) and not repeats_itself([*range(60), *[1, 2, 3] * 4, *range(9)])


@pytest.mark.parametrize("pairs", [6, 10])
def test_equal_arms_differ_no_more_often_than_the_level(pairs, monkeypatch):
    """Twelve correlated figures with heavy tails. At 5%, more than 33 of 400 has a chance below 0.3%."""
    monkeypatch.setattr("dsa_runtime.tools.ab.statistics.RESAMPLES", 256)
    chance, claims = np.random.default_rng(0), 0
    for _ in range(400):
        a, b = np.exp(0.05 * (chance.standard_t(3, (2, 12, pairs)) + chance.normal(size=(2, 1, pairs))))
        claims += any(change.p <= 0.05 for change in compare(a, b, 0.05))
    assert 0 < claims <= 33


def test_a_real_change_is_found_among_many_figures():
    a, b = np.exp(0.01 * np.random.default_rng(0).normal(size=(2, 30, 10)))
    b[7] *= 1.1
    changes = compare(a, b, 0.05)
    assert [index for index, change in enumerate(changes) if change.p <= 0.05] == [7]
    assert 0.08 < changes[7].low < 0.1 < changes[7].high < 0.12


def test_throughput_at_equal_acceptance():
    accepted = np.random.default_rng(0).uniform(2, 3, (2, 8)) * [[1], [1.2]]
    a, b = at_equal_acceptance(100 * accepted**0.8 * [[1], [1.05]], accepted)
    np.testing.assert_allclose(b / a, 1.05)


def test_the_text_for_long_prompts_never_changes():
    """Results of different releases are comparable only on the same prompts."""
    digest = hashlib.sha256("".join(documents()).encode()).hexdigest()
    assert digest == "2209366d802bbbf080d209af9fa3413f03048612ee6a8b7aa03803e415896771"
