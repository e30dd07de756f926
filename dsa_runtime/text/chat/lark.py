"""Pieces of llguidance's Lark. Each function gives an expression that may stand in a terminal."""

import json
from collections.abc import Iterable

ANY_TEXT = "/(?s:.*)/"
NOTHING = r"/[^\s\S]/"


def literal(text: str) -> str:
    return json.dumps(text)


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def all_of(expressions: Iterable[str]) -> str:
    return f"({' & '.join(expressions)})"


def other_than(expression: str) -> str:
    """Any other text. A negation alone would also match bytes that are no UTF-8."""
    return all_of([ANY_TEXT, f"~({expression})"])


def beginning_with(expression: str) -> str:
    """For use in a negation, where it is important that any bytes may follow, and not just any text.

    Only then does llguidance see that the negation can match no more. Otherwise it tries every length that a bound
    allows, and exceeds its limits.
    """
    return f"({expression} ~({NOTHING}))"


def text_without(tag: str) -> str:
    return other_than(beginning_with(f"{ANY_TEXT} {literal(tag)}"))
