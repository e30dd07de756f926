"""Pieces of llguidance's Lark. Each function gives an expression that may stand in a terminal."""

import json
from collections.abc import Iterable

ANY_TEXT = "/(?s:.*)/"


def literal(text: str) -> str:
    return json.dumps(text)


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def all_of(expressions: Iterable[str]) -> str:
    return f"({' & '.join(expressions)})"


def other_than(expression: str) -> str:
    """Any other text. A negation alone would also match bytes that are no UTF-8."""
    return all_of([ANY_TEXT, f"~({expression})"])


def text_without(tag: str) -> str:
    """Any text that does not hold a tag, whose first character is its only "<".

    It uses no negation: intersected with a bound on the length, one would exceed llguidance's limit on expressions.
    """
    after_bracket = ""  # what may follow a "<" up to the next: it ends, or differs from the tag, before the tag's end
    for character in reversed(tag.removeprefix("<")):
        escaped = f"\\x{{{ord(character):x}}}"
        alternatives = [f"[^<{escaped}][^<]*"]
        if after_bracket:
            alternatives.append(escaped + after_bracket)
        after_bracket = f"({'|'.join(alternatives)})?"
    return f"/[^<]*(<{after_bracket})*/"
