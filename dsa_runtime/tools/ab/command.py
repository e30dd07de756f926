"""Tests candidate b against control a."""

import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dsa_runtime.config import Settings
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.parallel.rendezvous import launched_rank
from dsa_runtime.prompt_file import Line
from dsa_runtime.tools.ab import report
from dsa_runtime.tools.ab.arms import ARMS, difference, rollback
from dsa_runtime.tools.ab.design import Design, lay_out, survey
from dsa_runtime.tools.ab.outputs import Gate
from dsa_runtime.tools.ab.process import in_fresh_process
from dsa_runtime.tools.ab.trial import run_trial
from dsa_runtime.tools.ab.verdict import judge
from dsa_runtime.tools.output import EXIT_CODES, Result, table, to_json, versions

TRIALS, PAGE = "ab.trials.jsonl", "ab.html"
FILES = TRIALS, PAGE
SPARSE = 1.5  # times index_topk: a prompt in which selection drops a third of the keys
INTERRUPTED = Gate("run", "open", "it was interrupted")


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM, as from a job's time limit, acts like Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run_trials(
    arms: Mapping[str, Settings], design: Design, trials: list[dict[str, Any]], out: Path | None
) -> Gate | None:
    """Appends to `trials`, and returns why it ended early. The order is a b, b a, a b, so that drift cancels."""
    pairs = arms["a"].ab.pairs
    for pair, arm in ((n, arm) for n in range(pairs) for arm in ARMS[:: -1 if n % 2 else 1]):
        print(f"trial    {len(trials) + 1} of {2 * pairs}: {arm}", file=sys.stderr)
        try:
            trial = {"arm": arm, "pair": pair} | in_fresh_process(run_trial, asdict(arms[arm]), design, pair)
        except DsaError as error:
            if not trials:  # nothing would be lost, and the control itself does not run
                raise DsaError(f"--a: {error}") from error
            return Gate("run", "fail" if arm == "b" else "open", f"{arm} did not finish: {error}")
        trials.append(trial)
        if out is not None:
            with (out / TRIALS).open("a") as file:
                print(to_json(trial), file=file)
    return None


def _coverage(design: Design, index_topk: int) -> Iterator[Gate]:
    least = int(SPARSE * index_topk)
    if all(len(case.tokens) < least for case in design.cases):
        blind = f"no prompt is well past index_topk={index_topk}, so a wrong selection may not show"
        yield Gate("sparse prompts", "open", f"{blind}; give one of {least} tokens, or raise cache.tokens")


def ab(arms: Mapping[str, Settings], lines: Sequence[Line], out: Path | None) -> Result:
    if any(launched_rank(settings.parallel.processes, exclusive=True) is not None for settings in arms.values()):
        raise DsaError("ab starts each trial's ranks itself, on one host. Run it without torchrun.")
    surveys, limits, trials = {}, arms["a"].thresholds, list[dict[str, Any]]()
    for arm, settings in arms.items():
        with blame(f"--{arm}"):
            surveys[arm] = in_fresh_process(survey, asdict(settings), lines)
    a, b = surveys.values()
    if not (changed := difference(a.resolved, b.resolved)):
        raise DsaError(
            "The arms resolve alike, so there is nothing to test. Give --a and --b overrides that differ here."
        )
    design = lay_out(a, b, arms["a"].ab)
    print(table(report.difference_rows(changed), ["Setting", "a", "b"], left=3), file=sys.stderr)
    try:
        with _interruptible():
            obstacle = _run_trials(arms, design, trials, out)
    except KeyboardInterrupt:
        obstacle = INTERRUPTED

    more = [*_coverage(design, a.index_topk), *filter(None, [obstacle])]
    pairs = list(zip(*([trial for trial in trials if trial["arm"] == arm] for arm in ARMS), strict=False))
    data: dict[str, Any] = judge(
        pairs, [case.place for batch in design.batches for case in batch], a.drafts + b.drafts, limits, more
    ) | {
        "difference": changed,
        "rollback": rollback(arms),
        "pairs": len(pairs),
        "cells": [cell._asdict() for cell in design.cells],
        "trials": [{key: value for key, value in trial.items() if key != "outputs"} for trial in trials],
        "settings": {"a": a.resolved, "b": b.resolved},
        "thresholds": asdict(limits),
        "versions": versions(),
    }
    if out is not None:
        (out / PAGE).write_text(report.as_html(data), encoding="utf-8", errors="replace")
    return Result(data, report.as_text(data), 130 if obstacle is INTERRUPTED else EXIT_CODES[data["verdict"]])
