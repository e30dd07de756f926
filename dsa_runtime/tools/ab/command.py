"""The ab command, which tests candidate b against control a.

A *trial* is one run of one arm, and a *pair* is a trial of each arm on the same prompts. A *gate* is one condition that
the candidate must meet. design.py decides what a trial runs, trial.py or remote.py runs it, and verdict.py judges.
"""

import asyncio
import signal
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dsa_runtime.config.settings import Settings
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.parallel.rendezvous import launched_rank
from dsa_runtime.prompt_file import PromptLine
from dsa_runtime.tools.ab import remote, report
from dsa_runtime.tools.ab.arms import difference, rollback
from dsa_runtime.tools.ab.client import Server
from dsa_runtime.tools.ab.design import Cell, lay_out, survey
from dsa_runtime.tools.ab.outputs import Gate
from dsa_runtime.tools.ab.process import in_fresh_process
from dsa_runtime.tools.ab.trial import run_trial
from dsa_runtime.tools.ab.verdict import judge
from dsa_runtime.tools.output import EXIT_CODES, Result, table, to_json, versions

TRIALS, PAGE = "ab.trials.jsonl", "ab.html"
FILES = TRIALS, PAGE
SPARSE_LENGTH = 1.5  # times index_topk: a prompt in which selection drops a third of the keys
PUBLISHED_TOPK = 2048  # taken for a server's index_topk, which it does not tell
INTERRUPTED = Gate("run", "open", "it was interrupted")


@dataclass(frozen=True)
class _Experiment:
    """A test that is ready to run, whether its arms are engines or servers."""

    resolved: dict[str, dict[str, Any]]  # each arm's settings
    run: Callable[[str, int], dict[str, Any]]  # runs a trial, given its arm and the number of its pair
    places: list[str]  # a name for each output
    cells: list[Cell]
    rollback: list[str]
    drafting_arms: int = 0
    gates: Sequence[Gate] = ()  # those that are known before the trials


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM, as from a job's time limit, acts like Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _trial_order(pairs: int) -> Iterator[tuple[int, str]]:
    """a b, b a, a b and so on, so that a drift in the machine's speed cancels."""
    for pair in range(pairs):
        for arm in ("b", "a") if pair % 2 else ("a", "b"):
            yield pair, arm


def _run_trials(
    run: Callable[[str, int], dict[str, Any]], pairs: int, trials: list[dict[str, Any]], out: Path | None
) -> Gate | None:
    """Run the trials, appending each to `trials`. If they end early, return a gate that says why."""
    for pair, arm in _trial_order(pairs):
        print(f"trial    {len(trials) + 1} of {2 * pairs}: {arm}", file=sys.stderr)
        try:
            trial = {"arm": arm, "pair": pair} | run(arm, pair)
        except DsaError as error:
            if not trials:  # nothing would be lost, and the control itself does not run
                raise DsaError(f"--a: {error}") from error
            return Gate("run", "fail" if arm == "b" else "open", f"{arm} did not finish: {error}")
        trials.append(trial)
        if out is not None:
            with (out / TRIALS).open("a") as file:
                print(to_json(trial), file=file)
    return None


def _coverage_gates(longest_prompt: int, index_topk: int, setting: str) -> list[Gate]:
    """An open gate if no prompt is long enough for the indexer's selection to matter."""
    least = int(SPARSE_LENGTH * index_topk)
    if longest_prompt >= least:
        return []
    cause = f"no prompt is well past index_topk={index_topk}, so a wrong selection may not show"
    return [Gate("sparse prompts", "open", f"{cause}; give one of {least} tokens, or raise {setting}")]


def ab(arms: Mapping[str, Settings], lines: Sequence[PromptLine], out: Path | None) -> Result:
    """Compare two configurations of the engine."""
    if any(launched_rank(settings.parallel.processes, exclusive=True) is not None for settings in arms.values()):
        raise DsaError("ab starts each trial's ranks itself, on one host. Run it without torchrun.")
    surveys = {}
    for arm, settings in arms.items():
        with blame(f"--{arm}"):
            surveys[arm] = in_fresh_process(survey, asdict(settings), lines)
    a, b = surveys.values()
    if a.resolved == b.resolved:
        raise DsaError(
            "The arms resolve alike, so there is nothing to test. Give --a and --b overrides that differ here."
        )
    design = lay_out(a, b, arms["a"].ab)
    experiment = _Experiment(
        resolved={"a": a.resolved, "b": b.resolved},
        run=lambda arm, pair: in_fresh_process(run_trial, asdict(arms[arm]), design, pair),
        places=[case.place for batch in design.batches for case in batch],
        cells=design.cells,
        rollback=rollback(arms),
        drafting_arms=[a.drafts, b.drafts].count(True),
        gates=_coverage_gates(max(len(case.tokens) for case in design.cases), a.index_topk, "cache.tokens"),
    )
    return _conduct(experiment, arms["a"], out)


def ab_servers(urls: Mapping[str, str], settings: Settings, lines: Sequence[PromptLine], out: Path | None) -> Result:
    """Compare two running servers."""
    servers = {}
    for arm, url in urls.items():
        with blame(f"--{arm}-url"):
            servers[arm] = Server.at(url, f"DSA_RUNTIME_{arm.upper()}_KEY")
    if servers["a"].url == servers["b"].url:
        raise DsaError("The arms are one server, so there is nothing to test. Give two URLs.")
    surveys = {}
    for arm, server in servers.items():
        with blame(f"--{arm}-url"):
            surveys[arm] = asyncio.run(remote.survey(server))
    a, b = surveys.values()
    design = remote.lay_out(a, b, settings.ab, lines)
    options = dict(a.options.items() & b.options.items())  # those that both take
    experiment = _Experiment(
        resolved={"a": a.resolved, "b": b.resolved},
        run=lambda arm, pair: asyncio.run(remote.run_trial(servers[arm], options, design, pair)),
        places=[case.place + suffix for suffix in ("", ", streamed") for case in design.cases],
        cells=design.cells,
        rollback=[servers["a"].url],
        gates=_coverage_gates(max(map(design.estimated_tokens, design.cases)), PUBLISHED_TOPK, "ab.long_context"),
    )
    return _conduct(experiment, settings, out)


def _conduct(experiment: _Experiment, settings: Settings, out: Path | None) -> Result:
    """Run the trials, judge the pairs that finished, and write the report."""
    changed = difference(experiment.resolved["a"], experiment.resolved["b"])
    trials: list[dict[str, Any]] = []
    print(table(report.difference_rows(changed), ["Setting", "a", "b"], left=3), file=sys.stderr)
    try:
        with _interruptible():
            early_end = _run_trials(experiment.run, settings.ab.pairs, trials, out)
    except KeyboardInterrupt:
        early_end = INTERRUPTED

    run_gates = list(experiment.gates)
    if early_end is not None:
        run_gates.append(early_end)
    a_trials = [trial for trial in trials if trial["arm"] == "a"]
    b_trials = [trial for trial in trials if trial["arm"] == "b"]
    pairs = list(zip(a_trials, b_trials, strict=False))
    judgement = judge(pairs, experiment.places, experiment.drafting_arms, settings.thresholds, run_gates)
    data: dict[str, Any] = judgement | {
        "difference": changed,
        "rollback": experiment.rollback,
        "pairs": len(pairs),
        "cells": [cell._asdict() for cell in experiment.cells],
        "trials": [{key: value for key, value in trial.items() if key != "outputs"} for trial in trials],
        "settings": experiment.resolved,
        "thresholds": asdict(settings.thresholds),
        "versions": versions(),
    }
    if out is not None:
        (out / PAGE).write_text(report.as_html(data), encoding="utf-8", errors="replace")
    return Result(data, report.as_text(data), 130 if early_end is INTERRUPTED else EXIT_CODES[data["verdict"]])
