"""The commands and their options."""

import argparse
from collections.abc import Sequence
from functools import partial

from dsa_runtime.version import installed_version

# Each command's purpose, and an example.
COMMANDS = {
    "generate": ("generate text; without --prompt or --input, from standard input", "--prompt 'def mean(values):'"),
    "plan": ("say whether a model fits, from its config.json", "model=glm-5.2 gpu=h200 parallel.tp=8"),
    "profile": ("time a step by stage, inside graph replay", "profile.batch=16 --out results"),
    "ab": ("test candidate b against control a", "--a indexer.fused=false --b indexer.fused=true ab=quick"),
    "doctor": ("check this machine and this checkpoint", "model.path=/models/GLM-5.2-FP8"),
    "serve": ("answer OpenAI's API over HTTP", "model.path=/models/GLM-5.2-FP8 parallel.tp=8 serve.port=8000"),
}
TEXT_OPTIONS = ("--prompt", "--stop")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """The command's name, as `command`, with its options and its `overrides`."""
    args = _main_parser().parse_args(argv[:1])
    return _command_parser(args.command).parse_intermixed_args(_bind_text(argv[1:]), args)


def _main_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsa-runtime",
        usage="%(prog)s COMMAND [OPTION ...] [OVERRIDE ...]",
        description="A runtime for DeepSeek-Sparse-Attention models. COMMAND --help lists a command's options.",
        epilog="commands:\n" + "".join(f"  {name:<10}{purpose}\n" for name, (purpose, _) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    parser.add_argument("--version", action="version", version=f"%(prog)s {installed_version()}")
    return parser


def _command_parser(command: str) -> argparse.ArgumentParser:
    purpose, example = COMMANDS[command]
    parser = argparse.ArgumentParser(
        prog=f"dsa-runtime {command}",
        usage="%(prog)s [OPTION ...] [OVERRIDE ...]",
        description=f"{purpose[0].upper()}{purpose[1:]}.",
        epilog=f"example: dsa-runtime {command} {example}",
        allow_abbrev=False,
    )
    add = parser.add_argument
    repeatable = partial(add, action="append", default=[])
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
    _add_hydra_options(parser)
    return parser


def _add_hydra_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("Hydra's options").add_argument
    add("-m", "--multirun", action="store_true", help="run every combination of comma-separated values")
    add("-c", "--cfg", choices=("job", "hydra", "all"), help="print the settings instead of running")
    add("-cd", "--config-dir", metavar="DIR", help="also look for config groups in DIR")


def _bind_text(argv: Sequence[str]) -> list[str]:
    """Join each text to its flag, or argparse would take a prompt that starts with a dash for an option."""
    bound = []
    words = iter(argv)
    for word in words:
        text = next(words, None) if word in TEXT_OPTIONS else None
        bound.append(word if text is None else f"{word}={text}")
    return bound
