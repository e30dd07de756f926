"""Reads the command's prompts from files and standard input."""

import io
import json
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.schema import check
from dsa_runtime.errors import DsaError, blame

KINDS: dict[str, Any] = {"prompt": str, "token_ids": tuple[int, ...], "messages": tuple[dict, ...]}
# Keys that look as if they would take effect, with the setting that does. They are refused.
MISPLACED = {
    **{key: key for key in ("max_tokens", "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids")},
    **{key: key for key in ("top_logprobs", "ignore_eos", "logprobs", "prompt_logprobs")},
    "sampling_params": "*",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
}
OTHER_SETTINGS = {field.name for field in fields(SamplingParams)} - MISPLACED.keys()
GUIDED_FIELDS = "guided_json", "guided_regex", "guided_choice", "guided_grammar"
SERVERS_FORMATS = "response_format", "structured_outputs", "ebnf", *GUIDED_FIELDS
SERVERS_CHAT_FIELDS = "tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"
# Data sets have columns with such names as "regex" and "tools", so these keys only get a warning, with this advice.
PERHAPS_MISPLACED = {
    **dict.fromkeys(OTHER_SETTINGS, 'If it should, put it into "sampling".'),
    **dict.fromkeys(SERVERS_FORMATS, 'To bind the output, put json_schema, regex or grammar into "sampling".'),
    **dict.fromkeys(SERVERS_CHAT_FIELDS, "Only the server reads it."),
}


class PromptLine(NamedTuple):
    """One prompt of the command: text, token ids or messages."""

    place: str  # where it was given, for use in errors
    prompt: Any
    namespace: str | None = None
    sampling: dict[str, Any] | None = None  # the line's own settings, over the command's
    warnings: tuple[str, ...] = ()  # of keys beside the prompt that look as if they would take effect


def read_text(path: str) -> str:
    """A file, or standard input for "-", without its byte-order mark and with plain line ends."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise DsaError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DsaError(f"{_name(path)}, line {line}: not valid {error.encoding}. Save it as UTF-8.") from error
    return io.StringIO(text, newline=None).read()


def read_prompts(path: str) -> list[PromptLine]:
    """The prompts of a JSON Lines file."""
    prompts = []
    # Not splitlines, which also breaks at separators that JSON allows inside strings.
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if line := line.removeprefix("\ufeff").strip():  # files joined end to end have a mark for each
            place = f"{_name(path)}, line {number}"
            with blame(place):
                prompts.append(_parse(line, place))
    if not prompts:
        raise DsaError(f"{_name(path)} is empty. Give it a JSON object on each line.")
    return prompts


def _name(path: str) -> str:
    return "standard input" if path == "-" else path


def _parse(line: str, place: str) -> PromptLine:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise DsaError(f"not valid JSON ({getattr(error, 'msg', error)}). Write one object on each line.") from error
    given = [key for key in KINDS if record.get(key) is not None] if isinstance(record, dict) else []
    if len(given) != 1:
        raise DsaError(f"expected an object with exactly one of {', '.join(KINDS)}.")
    # Other keys are the user's own notes, except those that look as if they would take effect.
    for key in record:
        if key in MISPLACED:
            raise DsaError(
                f'{key} cannot stand beside the prompt. Use sampling.{MISPLACED[key]} for all lines, or a "sampling" '
                "object for one."
            )
    [kind] = given
    prompt = check(kind, record[kind], KINDS[kind])
    namespace = check("namespace", record.get("namespace"), str | None)
    sampling = check("sampling", record.get("sampling"), dict | None)
    ignored = [key for key in record if key in PERHAPS_MISPLACED]
    warnings = tuple(f"{key} has no effect beside a prompt. {PERHAPS_MISPLACED[key]}" for key in ignored)
    return PromptLine(place, prompt, namespace, sampling, warnings)
