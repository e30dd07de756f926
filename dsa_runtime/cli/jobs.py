"""Runs a command under Hydra: as one job, or as a sweep with a job for each combination of values."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from typing import NoReturn

from hydra import version
from hydra._internal.hydra import Hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from dsa_runtime.cli.process import exiting_on_output_errors
from dsa_runtime.config.compose import CONFIG_NAME, hydra_errors, search_path
from dsa_runtime.errors import DsaError


@dataclass(frozen=True)
class Job:
    """One run of a command."""

    config: DictConfig
    overrides: list[str]
    number: int | None  # its place in a sweep


def run_jobs(args: argparse.Namespace, run: Callable[[Job], int]) -> list[int]:
    """Call `run` for each job, and return the exit codes. With --cfg, print the settings instead."""
    if args.config_dir and not os.path.isdir(args.config_dir):
        raise DsaError(f"--config-dir {args.config_dir} is not a folder.")
    users_folder = os.getcwd()
    codes = []

    def task(config: DictConfig) -> None:
        job = _current_job(config)
        if job.number is not None and os.environ.get("RANK", "0") == "0":
            print(f"job      {' '.join(job.overrides)}", file=sys.stderr)
        # hydra.job.chdir enters the job's own folder, which in a sweep is temporary. Every relative path that the user
        # gave, to read or to write, starts from where the command was run.
        with chdir(users_folder), _exiting_on_errors():
            codes.append(run(job))

    with hydra_errors(), _hydra(args.config_dir) as hydra:
        if args.cfg:
            with exiting_on_output_errors():
                hydra.show_cfg(CONFIG_NAME, args.overrides, args.cfg, package=None)
                sys.stdout.flush()
        elif args.multirun or hydra.get_mode(CONFIG_NAME, args.overrides) == RunMode.MULTIRUN:
            with tempfile.TemporaryDirectory() as records:  # a sweep insists on a folder for them
                overrides = [f"hydra.sweep.dir='{records}'", *args.overrides, "hydra.mode=MULTIRUN"]
                hydra.multirun(CONFIG_NAME, task, overrides)
        else:
            hydra.run(CONFIG_NAME, task, args.overrides)
    return codes


def exit_with_error(error: DsaError) -> NoReturn:
    print(f"dsa-runtime: error: {error}", file=sys.stderr)
    sys.exit(2)


@contextmanager
def _hydra(config_dir: str | None) -> Iterator[Hydra]:
    """The object behind `hydra.main`, which itself would read sys.argv and print errors in its own way."""
    version.setbase("1.3")
    try:
        yield Hydra.create_main_hydra2("dsa-runtime", search_path(config_dir or None))
    finally:
        GlobalHydra.instance().clear()


def _current_job(config: DictConfig) -> Job:
    state = HydraConfig.get()
    number = state.job.num if state.mode == RunMode.MULTIRUN else None
    return Job(config, list(state.overrides.task), number)


@contextmanager
def _exiting_on_errors() -> Iterator[None]:
    """Turn a job's expected errors into SystemExit. After any other exception, Hydra goes on with the sweep."""
    try:
        with exiting_on_output_errors():
            yield
    except DsaError as error:
        exit_with_error(error)
