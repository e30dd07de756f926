"""What an engine tells its user on standard error while it starts."""

import sys
from collections.abc import Mapping

from dsa_runtime.parallel.all_reduce_choice import Choice
from dsa_runtime.parallel.nccl import excess_streams_warning
from dsa_runtime.runner.capacity import Capacity
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.host_memory import HostLayout
from dsa_runtime.runner.model_runner import ModelRunner


def describe_path(
    config: RunnerConfig, capacity: Capacity, host_layout: HostLayout | None, all_reduce: Choice | None
) -> dict[str, str]:
    """Which path runs, and why. All of it is known before the model is loaded."""
    path = config.describe()
    path["capacity"] = capacity.describe(config.settings.cache.prefix)
    if config.layout.dp > 1:
        path["capacity"] += ", in each group"
    if host_layout is not None:
        path["host"] = host_layout.describe()
    if all_reduce is not None:
        path["reduce"] = all_reduce.description
    return path


def report(lines: Mapping[str, str]) -> None:
    for name, text in lines.items():
        print(f"{name:<9}{text}", file=sys.stderr)


def report_loaded(runner: ModelRunner, streams: Mapping[str, int | None], calibration: Mapping[str, str]) -> None:
    """What has been found while loading. `streams` are those of each region's replay."""
    bound = runner.config.settings.graphs.max_streams
    in_a_round = streams["round"]
    if runner.config.execution.captured:
        report({"streams": f"{in_a_round or 'not measured'} in a round"})
    if in_a_round is not None and in_a_round > bound:
        report({"warning": excess_streams_warning(bound, runner.groups.nccl_left_alone)})
    elif beyond := [f"{region} on {count}" for region, count in streams.items() if count is not None and count > bound]:
        report({"warning": f"These replay on more streams than graphs.max_streams={bound}: {', '.join(beyond)}."})
    report(calibration)
    for notice in runner.weight_notices:
        report({"weights": notice})
    for warning in runner.memory_warnings:
        report({"memory": warning})
