"""The dsa-runtime command."""

import argparse
import errno
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NoReturn
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from dsa_runtime.config.settings import CONFIG_PATH, hydra_errors, parse
from dsa_runtime.engine.worker import follow
from dsa_runtime.errors import DsaError
from dsa_runtime.parallel.rendezvous import launched_rank
from dsa_runtime.prompt_file import Line, read_prompts, read_text
from dsa_runtime.serve.command import serve
from dsa_runtime.tools import plan
from dsa_runtime.tools.doctor import command as doctor
from dsa_runtime.tools.generate import generate
from dsa_runtime.tools.output import Result, prepare_folder, to_json
from dsa_runtime.tools.profile import command as profile

# Each command's purpose, and an example.
COMMANDS = {
    "generate": ("generate text; without --prompt or --input, from standard input", "--prompt 'def mean(values):'"),
    "plan": ("say whether a model fits, from its config.json", "model=glm-5.2 gpu=h200 parallel.tp=8"),
    "profile": ("time a step by stage, inside graph replay", "profile.batch=16 --out results"),
    "ab": ("test candidate b against control a", "--a indexer.fused=false --b indexer.fused=true ab=quick"),
    "doctor": ("check this machine and this checkpoint", "model.path=/models/GLM-5.2-FP8"),
    "serve": ("answer OpenAI's API over HTTP", "model.path=/models/GLM-5.2-FP8 parallel.tp=8 serve.port=8000"),
}


def _parser(command: str) -> argparse.ArgumentParser:
    purpose, example = COMMANDS[command]
    parser = argparse.ArgumentParser(
        prog=f"dsa-runtime {command}",
        usage="%(prog)s [OPTION ...] [OVERRIDE ...]",
        description=f"{purpose[0].upper()}{purpose[1:]}.",
        epilog=f"example: dsa-runtime {command} {example}",
        allow_abbrev=False,
    )
    add, repeatable = parser.add_argument, partial(parser.add_argument, action="append", default=[])
    add("overrides", nargs="*", default=[], metavar="OVERRIDE", help="a setting, as KEY=VALUE; --cfg job lists them")
    if command == "generate":
        repeatable("--prompt", metavar="TEXT", help="a prompt; repeatable")
        repeatable("--stop", metavar="TEXT", help="a stop string; repeatable")
        add("--json", action="store_true", help="print a JSON line for each prompt")
    elif command != "serve":
        add("--json", action="store_true", help="print one JSON object")
        add("--out", metavar="DIR", help="also write the results to files in DIR")
    if command == "ab":
        repeatable("--a", metavar="OVERRIDE", help="for the control alone; repeatable")
        repeatable("--b", metavar="OVERRIDE", help="for the candidate alone; repeatable")
        add("--a-url", metavar="URL", help="the control is the OpenAI-compatible server at this base URL")
        add("--b-url", metavar="URL", help="and the candidate is this one")
    if command in ("generate", "ab"):
        repeatable("--input", metavar="FILE", help="JSON Lines of prompt, token_ids or messages")
    if command == "profile":
        add("--nsys", action="store_true", help="run under Nsight Systems; --out keeps its report")
    add = parser.add_argument_group("Hydra's options").add_argument
    add("-m", "--multirun", action="store_true", help="run every combination of comma-separated values")
    add("-c", "--cfg", choices=("job", "hydra", "all"), help="print the settings instead of running")
    add("-cd", "--config-dir", metavar="DIR", help="also look for config groups in DIR")
    return parser


def _command(argv: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(
        prog="dsa-runtime",
        usage="%(prog)s COMMAND [OPTION ...] [OVERRIDE ...]",
        description="A runtime for DeepSeek-Sparse-Attention models. COMMAND --help lists a command's options.",
        epilog="commands:\n" + "".join(f"  {name:<10}{purpose}\n" for name, (purpose, _) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    return parser.parse_args(argv[:1]).command


def main(argv: Sequence[str] | None = None) -> int:
    """A sweep ends with the highest status of its jobs."""
    argv, codes = sys.argv[1:] if argv is None else argv, [0]
    try:
        command = _command(argv)
        args = _parser(command).parse_intermixed_args(_bind_text(argv[1:]))
        lines = cache(partial(_prompts if command == "generate" else _inputs, args))  # a sweep reads them once
        _run_hydra(args, lambda config: codes.append(_run(command, config, args, lines)))
    except DsaError as error:
        _fail(error)
    except KeyboardInterrupt:
        return 130
    return max(codes)


def _run(command: str, config: DictConfig, args: argparse.Namespace, lines: Callable[[], list[Line]]) -> int:
    # Under torchrun every rank runs this command, and only rank 0 reads and prints.
    if command in ("generate", "profile", "doctor", "serve"):
        settings = parse(config)
        if launched_rank(settings.parallel.processes, exclusive=True):
            follow(settings)
            return 0
    if command == "generate":
        generate(config, lines(), args.stop, args.json)
    elif command == "serve":
        serve(config)
    else:
        return _run_tool(command, config, args, lines())
    return 0


def _run_tool(command: str, config: DictConfig, args: argparse.Namespace, lines: list[Line]) -> int:
    state = HydraConfig.get()

    def folder(files: Sequence[str]) -> Path | None:
        if args.out == "":
            raise DsaError("--out is empty. Name a folder.")
        job = str(state.job.num) if state.mode == RunMode.MULTIRUN else ""
        return (
            None if args.out is None else prepare_folder(Path(args.out, job).expanduser(), [f"{command}.json", *files])
        )

    result: Result
    if command == "plan":
        out, result = folder(()), plan.plan(config)
    elif command == "doctor":
        out, result = folder(()), doctor.doctor(config)
    elif command == "profile":
        result = profile.profile(config, args.nsys, out := folder(profile.FILES))
    else:
        from dsa_runtime.tools.ab import arms  # scipy takes a second to import
        from dsa_runtime.tools.ab import command as ab

        common, own = list(state.overrides.task), {"a": args.a, "b": args.b}
        if args.a_url is None and args.b_url is None:
            both = arms.compose_arms(common, own, args.config_dir)
            result = ab.ab(both, lines, out := folder(ab.FILES))
        else:
            urls = arms.server_arms(common, own, {"a": args.a_url, "b": args.b_url})
            result = ab.ab_servers(urls, parse(config), lines, out := folder(ab.FILES))
    data = to_json({"command": command, "overrides": list(state.overrides.task)} | result.data)
    if out is not None:
        (out / f"{command}.json").write_text(data + "\n")
        print(f"results  {out}", file=sys.stderr)
    print(data if args.json else result.text, flush=True)
    if result.code == 130:  # or a sweep would go on
        sys.exit(result.code)
    return result.code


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


def _inputs(args: argparse.Namespace) -> list[Line]:
    return [line for path in getattr(args, "input", ()) for line in read_prompts(path)]


def _prompts(args: argparse.Namespace) -> list[Line]:
    prompts = [Line(f"--prompt {number}", text) for number, text in enumerate(args.prompt, start=1)]
    prompts += _inputs(args)
    if prompts:
        return prompts
    if sys.stdin is None or sys.stdin.isatty() or not (text := read_text("-")):
        raise DsaError("The prompt is empty. Give --prompt TEXT or --input FILE, or pipe text to standard input.")
    return [Line("standard input", text)]


def _run_hydra(args: argparse.Namespace, task: Callable[[DictConfig], None]) -> None:
    """Run `task` under Hydra's own command line, once for each job."""

    def job(config: DictConfig) -> None:
        state = HydraConfig.get()
        if state.mode == RunMode.MULTIRUN and os.environ.get("RANK", "0") == "0":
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
