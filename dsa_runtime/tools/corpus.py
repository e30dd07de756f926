"""A fixed text from which `ab` and `doctor` cut long prompts for any model.

corpus.txt.gz holds 45 Python files of this project's first release, separated by form feeds. The embedded model, which
was trained on Python, predicts them well. They never change, so that results stay comparable between releases, and
they are compressed so that a search of the source does not find them.
"""

import gzip
import random
from itertools import cycle, islice
from pathlib import Path

from dsa_runtime.engine.input_processor import InputProcessor

CORPUS = Path(__file__).with_name("corpus.txt.gz")


def documents() -> list[str]:
    return gzip.decompress(CORPUS.read_bytes()).decode("utf-8").split("\f")


def source_tokens(inputs: InputProcessor, count: int) -> list[int]:
    """The first `count` tokens of the text, repeated if need be. Without a tokenizer they are seeded random ids."""
    if inputs.tokenizer is None:
        return random.Random(0).choices(range(inputs.shapes.vocab), k=count)
    tokens: list[int] = []
    for document in documents():
        if len(tokens) < count:
            ids = inputs.tokenizer.encode(document, special_tokens=not tokens)
            tokens += [token for token in ids if token < inputs.shapes.vocab]
    return list(islice(cycle(tokens), count))
