"""What both engines are asked to do, and what they report of it."""

import random
import time
from typing import NamedTuple

SAMPLED = {"temperature": 1.0, "top_p": 0.95}  # the checkpoint's defaults
CACHE_TOKENS = 262144
MAX_REQUESTS = 64
VOCAB = 154880 // 8  # a rank's part, and all that SGLang's stand-in has
LONG = 32768  # the tokens of a long prompt
chance = random.Random(0)


def prompt(length):
    """A new one each time, so that no cache has it."""
    return chance.choices(range(VOCAB // 20, VOCAB), k=length)


def seconds_of(work, *arguments):
    started = time.perf_counter()
    result = work(*arguments)
    return time.perf_counter() - started, result


def seconds_to_first_token(rank, tokens):
    return seconds_of(rank.generate, [tokens], 1, {})[0]


class Arrival(NamedTuple):
    """One streamed request of a load."""

    seconds: float  # from the load's start
    prompt: list[int]
    tokens: int


# An engine has four methods:
#   generate(prompts, tokens, sampling) waits for all prompts.
#   full_rounds(prompts, tokens, sampling) runs until the first request ends, and returns its rounds. So every round
#       has the whole batch, although the requests may accept different numbers of drafts.
#   stream(arrivals) returns, for each arrival, the seconds from the load's start at which it received tokens.
#   close()
