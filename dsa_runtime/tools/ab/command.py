"""Tests candidate b against control a."""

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
from dsa_runtime.tools.ab.arms import ARMS, difference, rollback
from dsa_runtime.tools.ab.client import Server
from dsa_runtime.tools.ab.design import Cell, lay_out, survey
from dsa_runtime.tools.ab.outputs import Gate
from dsa_runtime.tools.ab.process import in_fresh_process
from dsa_runtime.tools.ab.trial import run_trial
from dsa_runtime.tools.ab.verdict import judge
from dsa_runtime.tools.output import EXIT_CODES, Result, table, to_json, versions

TRIALS, PAGE = "ab.trials.jsonl", "ab.html"
FILES = TRIALS, PAGE
SPARSE = 1.5  # times index_topk: a prompt in which selection drops a third of the keys
PUBLISHED_TOPK = 2048  # a server does not tell its own
INTERRUPTED = Gate("run", "open", "it was interrupted")


@dataclass(frozen=True)
class _Experiment:
    resolved: dict[str, dict[str, Any]]  # by arm
    run: Callable[[str, int], dict[str, Any]]  # an arm's trial in a pair
    places: list[str]  # of the outputs
    cells: list[Cell]
    rollback: list[str]
    drafting: int = 0  # arms
    gates: Sequence[Gate] = ()


@contextmanager
def _interruptible() -> Iterator[None]:
    """SIGTERM, as from a job's time limit, acts like Ctrl-C."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run_trials(
    run: Callable[[str, int], dict[str, Any]], pairs: int, trials: list[dict[str, Any]], out: Path | None
) -> Gate | None:
    """Appends to `trials`, and returns why it ended early. The order is a b, b a, a b, so that drift cancels."""
    for pair, arm in ((n, arm) for n in range(pairs) for arm in ARMS[:: -1 if n % 2 else 1]):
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


def _coverage(longest: int, index_topk: int, setting: str) -> Iterator[Gate]:
    if longest < (least := int(SPARSE * index_topk)):
        blind = f"no prompt is well past index_topk={index_topk}, so a wrong selection may not show"
        yield Gate("sparse prompts", "open", f"{blind}; give one of {least} tokens, or raise {setting}")


def ab(arms: Mapping[str, Settings], lines: Sequence[PromptLine], out: Path | None) -> Result:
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
        drafting=a.drafts + b.drafts,
        gates=list(_coverage(max(len(case.tokens) for case in design.cases), a.index_topk, "cache.tokens")),
    )
    return _conduct(experiment, arms["a"], out)


def ab_servers(urls: Mapping[str, str], settings: Settings, lines: Sequence[PromptLine], out: Path | None) -> Result:
    servers, surveys = {}, {}
    for arm, url in urls.items():
        with blame(f"--{arm}-url"):
            servers[arm] = Server.at(url, f"DSA_RUNTIME_{arm.upper()}_KEY")
    if servers["a"].url == servers["b"].url:
        raise DsaError("The arms are one server, so there is nothing to test. Give two URLs.")
    for arm, server in servers.items():
        with blame(f"--{arm}-url"):
            surveys[arm] = asyncio.run(remote.survey(server))
    a, b = surveys.values()
    design, options = remote.lay_out(a, b, settings.ab, lines), dict(a.options.items() & b.options.items())
    experiment = _Experiment(
        resolved={"a": a.resolved, "b": b.resolved},
        run=lambda arm, pair: asyncio.run(remote.run_trial(servers[arm], options, design, pair)),
        places=[case.place + again for again in ("", ", streamed") for case in design.cases],
        cells=design.cells,
        rollback=[servers["a"].url],
        gates=list(_coverage(max(map(design.tokens, design.cases)), PUBLISHED_TOPK, "ab.long_context")),
    )
    return _conduct(experiment, settings, out)


def _conduct(experiment: _Experiment, settings: Settings, out: Path | None) -> Result:
    changed, limits, trials = difference(*experiment.resolved.values()), settings.thresholds, list[dict[str, Any]]()
    print(table(report.difference_rows(changed), ["Setting", "a", "b"], left=3), file=sys.stderr)
    try:
        with _interruptible():
            obstacle = _run_trials(experiment.run, settings.ab.pairs, trials, out)
    except KeyboardInterrupt:
        obstacle = INTERRUPTED

    more = [*experiment.gates, *filter(None, [obstacle])]
    pairs = list(zip(*([trial for trial in trials if trial["arm"] == arm] for arm in ARMS), strict=False))
    data: dict[str, Any] = judge(pairs, experiment.places, experiment.drafting, limits, more) | {
        "difference": changed,
        "rollback": experiment.rollback,
        "pairs": len(pairs),
        "cells": [cell._asdict() for cell in experiment.cells],
        "trials": [{key: value for key, value in trial.items() if key != "outputs"} for trial in trials],
        "settings": experiment.resolved,
        "thresholds": asdict(limits),
        "versions": versions(),
    }
    if out is not None:
        (out / PAGE).write_text(report.as_html(data), encoding="utf-8", errors="replace")
    return Result(data, report.as_text(data), 130 if obstacle is INTERRUPTED else EXIT_CODES[data["verdict"]])
