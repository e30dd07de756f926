"""What both engines run: *cases*, whose outputs are compared, and *cells*, which are timed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.settings import AbSettings
from dsa_runtime.engine.preflight import Preflight, preflight
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.prompt_file import PromptLine, read_prompts
from dsa_runtime.tools.ab.arms import resolved
from dsa_runtime.tools.corpus import source_tokens

SHORT_PROMPTS = Path(__file__).with_name("corpus.jsonl")
NEAR_CAPACITY = "near capacity"
FULL = 0.95  # the part of the control's KV cache that the cell near capacity fills
CORPUS_TOKENS = 2**16
# Tokens between the starts of prompts in the corpus. They are primes, so that prompts rarely share a prefix.
CASE_STRIDE = 997
REQUEST_STRIDE = 1009
PAIR_STRIDE = 4099


class Case(NamedTuple):
    """A prompt on which the arms' outputs are compared."""

    place: str  # its name in the report
    tokens: list[int]
    text: str | None  # what the report shows, in place of the decoded tokens


class Cell(NamedTuple):
    """A workload that is timed: equal requests that arrive at once."""

    name: str
    requests: int
    prompt_tokens: int
    new_tokens: int


def batch_1_cells(short_context: int, long_context: int, new_tokens: int) -> tuple[Cell, Cell]:
    """The short cell and the long one. However little room there is, the long prompt is at least twice the short."""
    long_prompt = max(long_context - new_tokens, 2)
    short_prompt = max(min(short_context - new_tokens, long_prompt // 2), 1)
    return Cell("batch 1, short", 1, short_prompt, new_tokens), Cell("batch 1, long", 1, long_prompt, new_tokens)


@dataclass(frozen=True)
class Survey:
    """What is known of an arm before its weights load."""

    resolved: dict[str, Any]
    capacity: int
    max_context: int
    max_requests: int
    index_topk: int
    drafts: bool
    cases: list[Case]
    corpus: list[int]  # the tokens from which the cells' prompts are cut


def _short_prompts(checked: Preflight) -> list[list[int]]:
    if checked.inputs.tokenizer is None:
        return []
    prompts = []
    for line in read_prompts(str(SHORT_PROMPTS)):
        with suppress(DsaError):  # the model has no chat template, or too short a context
            request = replace(checked.inputs, cache_tokens=None).process(line.prompt, SamplingParams(max_tokens=1))
            prompts.append(list(request.prompt))
    return prompts


def _shipped_cases(checked: Preflight, corpus: list[int]) -> list[Case]:
    """Long cases around index_topk and short ones, in turn. The first long one crosses it as it is continued."""
    topk = checked.config.shapes.indexer.top_k
    settings = checked.config.settings.ab
    long_lengths = cycle([topk - settings.new_tokens // 2, 2 * topk, topk + 1, topk, 4 * topk, topk - 1])
    short_prompts = _short_prompts(checked)
    cases = []
    for number in range(settings.prompts):
        if number % 2 == 0:
            tokens = cut(corpus, CASE_STRIDE * number, max(next(long_lengths), 1))
        elif short_prompts:
            tokens = short_prompts.pop(0)
        else:
            tokens = cut(corpus, CASE_STRIDE * number, max(topk // 8, 1))
        cases.append(Case(f"prompt {number + 1}", tokens, None))
    return cases


def survey(settings: dict[str, Any], lines: Sequence[PromptLine]) -> Survey:
    """Resolve an arm's settings, and tokenize the user's prompts, or else the shipped ones."""
    checked = preflight(settings)
    cases = []
    for line in lines:
        with blame(line.place):
            request = checked.inputs.process(
                line.prompt, SamplingParams(max_tokens=checked.config.settings.ab.new_tokens)
            )
        cases.append(Case(line.place, list(request.prompt), line.prompt if isinstance(line.prompt, str) else None))
    corpus = [token for case in cases for token in case.tokens] or source_tokens(checked.inputs, CORPUS_TOKENS)
    capacity = checked.capacity
    return Survey(
        resolved=resolved(checked),
        capacity=capacity.tokens,
        max_context=capacity.max_context,
        max_requests=checked.config.settings.scheduler.max_requests,
        index_topk=checked.config.shapes.indexer.top_k,
        drafts=checked.config.speculative.depth > 0,
        cases=cases or _shipped_cases(checked, corpus),
        corpus=corpus,
    )


def cut(corpus: Sequence[int], start: int, length: int) -> list[int]:
    """`length` tokens from `start` on, wrapping around the corpus's end."""
    start %= len(corpus)
    return list(islice(cycle(corpus), start, start + length))


@dataclass(frozen=True)
class Design:
    """Everything that a trial runs. It is the same for both arms."""

    cases: list[Case]
    new_tokens: int
    cells: list[Cell]
    corpus: list[int]

    @property
    def batches(self) -> list[list[Case]]:
        """The cases, the same again, and a full KV cache. Some faults show only after a prefix hit, or when full."""
        # In reverse, since the latest is the likeliest to be still cached.
        again = [case._replace(place=f"{case.place}, again") for case in reversed(self.cases)]
        [cell] = (cell for cell in self.cells if cell.name == NEAR_CAPACITY)
        description = f"({cell.prompt_tokens:,} tokens of the corpus)"
        near_capacity = [
            Case(f"{NEAR_CAPACITY}, request {number}", tokens, description)
            for number, tokens in enumerate(self.prompts(cell, 0), start=1)
        ]
        return [self.cases, again, near_capacity]

    def prompts(self, cell: Cell, pair: int) -> list[list[int]]:
        """A cell's prompts. Both trials of a pair get the same ones, and each pair gets others."""
        starts = (PAIR_STRIDE * pair + REQUEST_STRIDE * number for number in range(cell.requests))
        return [cut(self.corpus, start, cell.prompt_tokens) for start in starts]


def lay_out(a: Survey, b: Survey, settings: AbSettings) -> Design:
    """Size the cells by the control, so that a candidate with less room shows it. Every request still fits both."""
    max_context = min(a.max_context, b.max_context)
    new = settings.new_tokens
    if max_context <= 2 * new:
        raise DsaError(f"ab.new_tokens={new} is too many for requests of at most {max_context} tokens. Lower it.")

    def cell(name: str, requests: int, context: int, new_tokens: int = new) -> Cell:
        return Cell(name, requests, max(min(context, max_context) - new_tokens, 1), new_tokens)

    short_context = a.index_topk // 2 + new
    long_context = min(settings.long_context, max_context)
    moderate_requests = min(settings.concurrency, a.max_requests)
    moderate_context = min(2 * a.index_topk, long_context, a.capacity // (2 * moderate_requests))
    full_tokens = int(FULL * a.capacity)
    full_requests = max(min(a.max_requests, full_tokens // short_context), 1)
    cells = [
        *batch_1_cells(short_context, long_context, new),
        cell("moderate concurrency", moderate_requests, moderate_context),
        cell(NEAR_CAPACITY, full_requests, full_tokens // full_requests),
    ]
    if a.drafts or b.drafts:
        cells.append(cell("speculation", 1, min(a.index_topk, long_context) + 2 * new, 2 * new))
    cases = [case._replace(tokens=case.tokens[: max_context - new]) for case in a.cases]
    return Design(cases, new, cells, a.corpus)
