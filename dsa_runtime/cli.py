"""The dsa-runtime command."""

import argparse
import errno
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NoReturn
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from dsa_runtime.config import CONFIG_PATH, hydra_errors
from dsa_runtime.engine.engine import Engine, Generation
from dsa_runtime.engine.setup import Setup
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.prompt_file import Line, read_prompts, read_text

NOT_BUILT = ("plan", "profile", "ab", "doctor", "serve")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsa-runtime",
        usage="%(prog)s generate [OPTION ...] [OVERRIDE ...]",
        description="Generate text from a DeepSeek-Sparse-Attention model. Without --prompt or --input, standard input "
        "is the prompt.",
        epilog="example: dsa-runtime generate --prompt 'def mean(values):' sampling.temperature=0.7",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", choices=("generate", *NOT_BUILT), metavar="generate", help="the only command so far")
    add("overrides", nargs="*", default=[], metavar="OVERRIDE", help="a setting, as KEY=VALUE; --cfg job lists them")
    add("--prompt", action="append", default=[], metavar="TEXT", help="a prompt; repeatable")
    add("--input", action="append", default=[], metavar="FILE", help="JSON Lines of prompt, token_ids or messages")
    add("--stop", action="append", default=[], metavar="TEXT", help="a stop string; repeatable")
    add("--json", action="store_true", help="print a JSON line for each prompt")
    add = parser.add_argument_group("Hydra's options").add_argument
    add("-m", "--multirun", action="store_true", help="run every combination of comma-separated values")
    add("-c", "--cfg", choices=("job", "hydra", "all"), help="print the settings instead of running")
    add("-cd", "--config-dir", metavar="DIR", help="also look for config groups in DIR")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_intermixed_args(_bind_text(sys.argv[1:] if argv is None else argv))
    try:
        if args.command in NOT_BUILT:
            raise DsaError(f"The {args.command} command is not built yet. Use generate.")
        prompts = [] if args.cfg else _prompts(args)
        _run_hydra(args, lambda config: _generate(config, prompts, args))
    except DsaError as error:
        _fail(error)
    except KeyboardInterrupt:
        return 130
    return 0


def _fail(error: DsaError) -> NoReturn:
    print(f"dsa-runtime: error: {error}", file=sys.stderr)
    sys.exit(2)


def _bind_text(argv: Sequence[str]) -> list[str]:
    """Join each text to its flag, or argparse would take a prompt that starts with a dash for an option."""
    words, bound = iter(argv), []
    for word in words:
        text = next(words, None) if word in ("--prompt", "--stop") else None
        bound.append(word if text is None else f"{word}={text}")
    return bound


def _prompts(args: argparse.Namespace) -> list[Line]:
    prompts = [Line(f"--prompt {number}", text) for number, text in enumerate(args.prompt, start=1)]
    prompts += [prompt for path in args.input for prompt in read_prompts(path)]
    if prompts:
        return prompts
    if sys.stdin is None or sys.stdin.isatty() or not (text := read_text("-")):
        raise DsaError("The prompt is empty. Give --prompt TEXT or --input FILE, or pipe text to standard input.")
    return [Line("standard input", text)]


def _run_hydra(args: argparse.Namespace, task: Callable[[DictConfig], None]) -> None:
    """Run `task` under Hydra's own command line, once for each job."""

    def job(config: DictConfig) -> None:
        state = HydraConfig.get()
        if state.mode == RunMode.MULTIRUN:
            print(f"job      {' '.join(state.overrides.task)}", file=sys.stderr)
        # Leaving by SystemExit gets past Hydra, which would add its own report and go on with the sweep.
        try:
            task(config)
        except DsaError as error:
            _fail(error)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.ENOSPC):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush into it again
            sys.exit(141 if error.errno == errno.EPIPE else f"dsa-runtime: error: {error.strerror}.")

    if args.config_dir and not os.path.isdir(args.config_dir):
        raise DsaError(f"--config-dir {args.config_dir} is not a folder.")
    flags = [f"--{name.replace('_', '-')}={value}" for name in ("cfg", "config_dir") if (value := getattr(args, name))]
    with tempfile.TemporaryDirectory() as folder, hydra_errors():  # a sweep insists on a folder for its records
        sweep = ["--multirun", f"hydra.sweep.dir='{folder}'"] if args.multirun else []
        # Hydra reads its arguments from sys.argv, and passes exceptions on only if this variable is set.
        with (
            mock.patch.object(sys, "argv", ["dsa-runtime", *flags, *sweep, *args.overrides]),
            mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        ):
            hydra.main(config_path=CONFIG_PATH, config_name="config", version_base="1.3")(job)()


def _generate(config: DictConfig, prompts: list[Line], args: argparse.Namespace) -> None:
    setup = Setup(config)
    params = replace(setup.sampling, stop=[*(setup.sampling.stop or ()), *args.stop])
    for place, prompt, namespace in prompts:
        with blame(place):
            setup.request(prompt, params, namespace)
    with Engine(setup) as engine:
        started = time.perf_counter()
        generations = [engine.submit(line.prompt, params, namespace=line.namespace) for line in prompts]
        for (place, prompt, _), generation in zip(prompts, generations, strict=True):
            if args.json:
                print(json.dumps(asdict(generation.result())), flush=True)
                continue
            print(f"--- {place}\n" if len(prompts) > 1 else "", end="", flush=True)
            if isinstance(prompt, str) and sys.stdout.isatty():  # context for a reader, but no part of the output
                print(f"\n{prompt}", end="", file=sys.stderr, flush=True)
            _stream(generation, as_text=setup.intake.tokenizer is not None)
        print(_summary(engine.stats(), time.perf_counter() - started), file=sys.stderr)


def _summary(stats: dict[str, Any], seconds: float) -> str:
    tokens = stats["generated_tokens"]
    parts = [f"{tokens:,} tokens in {seconds:.2f} s, {tokens / seconds:,.1f} tokens/s"]
    if stats["tokens_per_round"] and stats["acceptance_by_position"]:
        shares = " ".join(f"{share:.0%}" for share in stats["acceptance_by_position"])
        parts.append(f"{stats['tokens_per_round']:.2f} tokens a round, accepted by position {shares}")
    if stats["launches_per_round"]:
        parts.append(f"launches a round {stats['launches_per_round']:g}, streams {stats['streams']['round']}")
    return "; ".join(parts)


def _stream(generation: Generation, as_text: bool) -> None:
    for delta in generation:
        print(delta.text if as_text else "".join(f"{token} " for token in delta.token_ids), end="", flush=True)
    print(flush=True)
