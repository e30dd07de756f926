"""Long prompts for any model, without shipping any: this package's own source serves as the text."""

import random
from itertools import cycle, islice
from pathlib import Path

from dsa_runtime.engine.intake import Intake

PACKAGE = Path(__file__).parents[1]


def source_files() -> list[Path]:
    return sorted(PACKAGE.glob("[em]*/*.py"))


def source_tokens(intake: Intake, count: int) -> list[int]:
    """The text repeats if it must. A model without a tokenizer gets seeded random ids."""
    if intake.tokenizer is None:
        return random.Random(0).choices(range(intake.shapes.vocab), k=count)
    tokens: list[int] = []
    for path in source_files():
        if len(tokens) < count:
            ids = intake.tokenizer.encode(path.read_text(encoding="utf-8"), special_tokens=not tokens)
            tokens += [token for token in ids if token < intake.shapes.vocab]
    return list(islice(cycle(tokens), count))
