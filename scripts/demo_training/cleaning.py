"""Turning one source file into training text, or rejecting it."""

import ast
import re
import warnings
import zlib
from dataclasses import dataclass
from pathlib import Path

from demo_training.licences import RESTRICTED
from demo_training.tokenizer import SPECIAL_TOKENS, chat_sample

HEADER_CHARACTERS = 1500
LEADING_COMMENTS = re.compile(r"\A(?:[ \t]*(?:#.*)?\n)+")
GENERATED = re.compile(r"auto-?generated|automatically generated|generated (by|from)|@generated|do not edit", re.I)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
QUOTES = '"""'

Lines = dict[int, str]


@dataclass(frozen=True)
class Document:
    text: str
    chats: list[str]
    fingerprints: frozenset[int]  # Of the lines long enough to identify a copy.


def clean(path: Path, shorten_docstrings: bool) -> Document | None:
    try:
        source = path.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError):
        return None
    header = source[:HEADER_CHARACTERS]
    if GENERATED.search(header) or RESTRICTED.search(header) or any(token in source for token in SPECIAL_TOKENS):
        return None
    source = LEADING_COMMENTS.sub("", source)
    try:
        with warnings.catch_warnings(action="ignore"):
            module = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None

    lines = dict(enumerate(source.split("\n"), start=1))  # Keyed as in the syntax tree, whatever gets deleted.
    if shorten_docstrings:
        _shorten_docstrings(module, lines)
    text = "\n".join(lines.values())
    if _looks_like_data(text):
        return None
    long_lines = (stripped for line in lines.values() if len(stripped := line.strip()) >= 24)
    fingerprints = frozenset(zlib.crc32(line.encode()) for line in long_lines)
    return Document(text, _chats(module, lines), fingerprints)


def _looks_like_data(text: str) -> bool:
    lines = text.split("\n")
    return (
        text.count("def ") * 80 < len(lines)
        or max(map(len, lines)) > 300
        or sum(map(text.count, "0123456789")) > 0.05 * len(text)
        or len(text.encode()) > 1.02 * len(text)
    )


def _shorten_docstrings(node: ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, lines: Lines) -> None:
    """Keep first paragraphs only. Otherwise the likeliest continuation of a signature is pages of parameter lists."""
    for child in node.body:
        if isinstance(child, DEFINITIONS):
            _shorten_docstrings(child, lines)
    if not ast.get_docstring(node, clean=False):
        return
    first, last = node.body[0].lineno, node.body[0].end_lineno or 0
    blank = next((n for n in range(first + 1, last) if not lines[n].strip()), None)
    if blank is None or not lines[last].endswith(QUOTES):
        return
    for number in range(blank, last + 1):
        del lines[number]
    if blank == first + 1:
        lines[first] += QUOTES
    else:
        lines[blank - 1] += "\n" + " " * node.body[0].col_offset + QUOTES


def _chats(module: ast.Module, lines: Lines) -> list[str]:
    """One conversation per short documented function: its summary is the request, its source the reply."""
    chats: list[str] = []
    for node in module.body:
        if not isinstance(node, ast.FunctionDef) or node.decorator_list or len(node.body) < 2:
            continue
        summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
        code = [lines[n] for n in range(node.lineno, (node.end_lineno or 0) + 1) if n in lines]
        if 15 <= len(summary) <= 160 and summary.isascii() and len(code) <= 25:
            chats.append(chat_sample(summary, "\n".join(code) + "\n", with_system=len(chats) % 4 == 1))
    return chats
