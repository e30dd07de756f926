"""What both arms run: prompts for the output gates, and cells for speed."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.settings import AbSettings
from dsa_runtime.engine.setup import Setup
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.prompt_file import PromptLine, read_prompts
from dsa_runtime.tools.ab.arms import resolved
from dsa_runtime.tools.corpus import source_tokens

CORPUS = Path(__file__).with_name("corpus.jsonl")
CROWDED = "near capacity"
FULL = 0.95  # of the control's pool, in the cell near capacity
STREAM_TOKENS = 2**16


class Case(NamedTuple):
    place: str
    tokens: list[int]
    text: str | None


class Cell(NamedTuple):
    name: str
    requests: int
    prompt_tokens: int
    new_tokens: int


@dataclass(frozen=True)
class Survey:
    """What an arm's set-up says, before its weights load."""

    resolved: dict[str, Any]
    capacity: int
    max_context: int
    max_requests: int
    index_topk: int
    drafts: bool
    cases: list[Case]
    stream: list[int]  # that the cells' prompts are cut from


def _shipped_cases(setup: Setup, stream: list[int]) -> list[Case]:
    """Long ones around index_topk and short ones, in turn. The first long one crosses it as it is continued."""
    k, own, tokenizer = setup.source.shapes.index_topk, setup.settings.ab, setup.intake.tokenizer
    lengths = [max(k - own.new_tokens // 2, 1), 2 * k, k + 1, k, 4 * k, max(k - 1, 1)]
    short, cases = [], []
    for line in read_prompts(str(CORPUS)) if tokenizer is not None else ():
        try:
            short.append(setup.intake.request(line.prompt, SamplingParams(max_tokens=1)).tokens)
        except DsaError:  # the model has no chat template, or too short a context
            continue
    for number in range(own.prompts):
        length = lengths[number // 2 % len(lengths)] if number % 2 == 0 else max(k // 8, 1)
        tokens = short.pop(0) if number % 2 and short else cut(stream, 997 * number, length)
        cases.append(Case(f"prompt {number + 1}", tokens, None))
    return cases


def survey(settings: dict[str, Any], lines: Sequence[PromptLine]) -> Survey:
    setup, cases = Setup(settings), []
    for line in lines:
        with blame(line.place):
            request = setup.request(line.prompt, SamplingParams(max_tokens=setup.settings.ab.new_tokens))
        cases.append(Case(line.place, request.tokens, line.prompt if isinstance(line.prompt, str) else None))
    stream = [token for case in cases for token in case.tokens] or source_tokens(setup.intake, STREAM_TOKENS)
    capacity, shapes = setup.capacity, setup.source.shapes
    return Survey(
        resolved=resolved(setup),
        capacity=capacity.tokens,
        max_context=capacity.max_context,
        max_requests=setup.settings.scheduler.max_requests,
        index_topk=shapes.index_topk,
        drafts=setup.window.depth > 0,
        cases=cases or _shipped_cases(setup, stream),
        stream=stream,
    )


def cut(stream: Sequence[int], start: int, length: int) -> list[int]:
    start %= len(stream)
    return list(islice(cycle(stream), start, start + length))


@dataclass(frozen=True)
class Design:
    cases: list[Case]
    new_tokens: int
    cells: list[Cell]
    stream: list[int]

    @property
    def batches(self) -> list[list[Case]]:
        """For the output gates, since some faults show only after a prefix hit, or in a full pool."""
        [cell] = (cell for cell in self.cells if cell.name == CROWDED)
        about = f"({cell.prompt_tokens:,} tokens of the corpus)"
        crowd = [Case(f"{CROWDED}, request {n}", tokens, about) for n, tokens in enumerate(self.prompts(cell, 0), 1)]
        again = [case._replace(place=f"{case.place}, again") for case in reversed(self.cases)]  # the latest is cached
        return [self.cases, again, crowd]

    def prompts(self, cell: Cell, pair: int) -> list[list[int]]:
        """Both trials of a pair get the same, and each pair others."""
        first = 4099 * pair
        return [cut(self.stream, first + 1009 * number, cell.prompt_tokens) for number in range(cell.requests)]


def lay_out(a: Survey, b: Survey, own: AbSettings) -> Design:
    """Sized by the control, so that a candidate with less room shows it. But every request fits both."""
    context, new = min(a.max_context, b.max_context), own.new_tokens
    if context <= 2 * new:
        raise DsaError(f"ab.new_tokens={new} is too many for requests of at most {context} tokens. Lower it.")

    def cell(name: str, requests: int, length: int, new_tokens: int = new) -> Cell:
        return Cell(name, requests, max(min(length, context) - new_tokens, 1), new_tokens)

    short, long = a.index_topk // 2 + new, min(own.long_context, context)
    crowd = max(min(a.max_requests, int(FULL * a.capacity) // short), 1)
    several = min(own.concurrency, a.max_requests)
    cells = [
        cell("batch 1, short", 1, short),
        cell("batch 1, long", 1, long),
        cell("moderate concurrency", several, min(2 * a.index_topk, long, a.capacity // (2 * several))),
        cell(CROWDED, crowd, int(FULL * a.capacity) // crowd),
    ]
    if a.drafts or b.drafts:
        cells.append(cell("speculation", 1, min(a.index_topk, long) + 2 * new, 2 * new))
    cases = [case._replace(tokens=case.tokens[: context - new]) for case in a.cases]
    return Design(cases, new, cells, a.stream)
