"""Chooses a checkpoint's chat format."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from dsa_runtime.errors import DsaError
from dsa_runtime.text.chat.deepseek_v32 import DeepseekV32Format
from dsa_runtime.text.chat.format import GREETING, ChatFormat, NoChat
from dsa_runtime.text.chat.template import TemplateFormat

MAX_TEMPLATE_BYTES = 1_000_000


def choose_format(folder: Path, tokenizer: Any, template_file: str | None) -> ChatFormat:
    """The user's template, else the checkpoint's, else the format of its family. `tokenizer` is transformers'."""
    if template_file is not None:
        tokenizer.chat_template = _read_template(Path(template_file).expanduser())
        chosen = TemplateFormat(tokenizer, f"the template {template_file}")
        _require_valid_jinja(chosen, template_file)
        return chosen
    if tokenizer.chat_template:
        return TemplateFormat(tokenizer, "the checkpoint's template")
    if _model_type(folder) == "deepseek_v32":
        return DeepseekV32Format(folder)
    return NoChat()


def _read_template(path: Path) -> str:
    try:
        if not path.is_file():
            raise DsaError(f"serve.chat_template must name a Jinja file, and {path} is no file.")
        if not 0 < path.stat().st_size <= MAX_TEMPLATE_BYTES:
            raise DsaError(f"serve.chat_template must have 1 to {MAX_TEMPLATE_BYTES:,} bytes, which {path} has not.")
        return path.read_text(encoding="utf-8")
    except (OSError, ValueError) as error:
        raise DsaError(f"Cannot read serve.chat_template: {error}.") from error


def _require_valid_jinja(chosen: ChatFormat, name: str) -> None:
    try:
        chosen.render(GREETING)
    except DsaError as error:
        cause = error.__cause__
        if isinstance(cause, TemplateSyntaxError):  # any other failure may be due to these messages
            raise DsaError(f"serve.chat_template: {name}, line {cause.lineno}: {cause.message}") from error


def _model_type(folder: Path) -> object:
    try:
        return json.loads((folder / "config.json").read_bytes()).get("model_type")
    except FileNotFoundError:  # a folder with a tokenizer alone
        return None
