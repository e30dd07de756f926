"""llguidance's errors, as a caller should read them. All grammars reach it as Lark, which few callers have written."""

import re
import textwrap
from dataclasses import dataclass

from dsa_runtime.errors import DsaError

MAX_CAUSE_CHARACTERS = 400

POSITION = re.compile(r"at \d+\(\d+\): ")
QUOTED_LARK = re.compile(r"\n *\d+ \| .*", re.DOTALL)
MARKS_UNDER_A_LINE = re.compile(r"^ *\^+$", re.MULTILINE)
# The causes that llguidance puts in its own terms, by a part of its message.
PLAIN_CAUSES = {
    "NoExtension": "no text can satisfy it.",
    "'coerce_one_of'": "the branches of a oneOf may overlap. Use anyOf, or require a different constant in each.",
}


@dataclass(frozen=True)
class GrammarFault:
    cause: str  # on one line
    position: str = ""  # in the Lark text, as "at LINE(COLUMN): "

    @classmethod
    def from_error(cls, error: str) -> "GrammarFault":
        text = error.removesuffix("<non-verbose/>").partition("<backtrace>")[0]
        text = MARKS_UNDER_A_LINE.sub("", QUOTED_LARK.sub("", text))
        found = POSITION.match(text)
        position = found[0] if found else ""
        for part, cause in PLAIN_CAUSES.items():
            if part in text:
                return cls(cause, position)
        cause = textwrap.shorten(text.removeprefix(position), MAX_CAUSE_CHARACTERS, placeholder=" ...")
        return cls(cause.rstrip(".") + ".", position)


class Unenforceable(DsaError):
    """The refusal of a grammar. Its bare `cause` is for a caller that has written the Lark on another's behalf."""

    def __init__(self, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.cause = cause
