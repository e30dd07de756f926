"""A step as plain values, which every rank carries out alike."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.memory.paging import PAGE, cdiv
from dsa_runtime.runner.prefill import Chunk
from dsa_runtime.scheduler.scheduler import Plan, Span
from dsa_runtime.scheduler.snapshots import Move


class Admission(NamedTuple):
    entry: int
    params: SamplingParams
    seed: int
    limit: int
    stop_tokens: list[int]


@dataclass(frozen=True)
class Orders:
    admitted: list[Admission]
    moves: Sequence[Move]
    mappings: Sequence[tuple[int, int, int]]
    decode: list[int]  # entries
    context: int
    chunks: list[Chunk]
    saves: Sequence[Move]
    # For the layer split: the pages that the round and the prefill use.
    round_pages: list[int]
    prefill_pages: list[int]
    width: int = 0  # of the round, if windows are sized by confidence
    rehearsal: bool = False  # the round's requests are made up

    @classmethod
    def rehearsed(cls, requests: int, context: int, width: int) -> Self:
        return cls([], [], [], list(range(1, 1 + requests)), context, [], [], [], [], width, rehearsal=True)

    @classmethod
    def of(cls, plan: Plan, with_pages: bool) -> Self:
        def pages(lists: Iterable[list[int]]) -> list[int]:
            return sorted(set[int]().union(*lists)) if with_pages else []

        return cls(
            [Admission(r.entry, r.params, r.seed, r.limit, list(r.stop_tokens)) for r in plan.admitted],
            plan.moves,
            plan.mappings,
            [request.entry for request in plan.decode],
            plan.context,
            [_chunk(span) for span in plan.prefill],
            plan.saves,
            pages(request.pages for request in plan.decode),
            pages(request.pages[: cdiv(end, PAGE)] for request, _, end in plan.prefill),
            plan.width,
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"admitted": [(entry, asdict(params), *rest) for entry, params, *rest in self.admitted]}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        admitted = [Admission(entry, SamplingParams(**params), *rest) for entry, params, *rest in fields["admitted"]]
        return cls(**{**fields, "admitted": admitted, "chunks": [Chunk(*chunk) for chunk in fields["chunks"]]})


def _chunk(span: Span) -> Chunk:
    request, start, end = span
    scored_end = min(end, request.prompt_length - 1)
    wanted = request.params.prompt_logprobs and len(request.prompt_logprobs) < scored_end
    following = None if span.last else request.tokens[end]
    return Chunk(request.entry, start, request.tokens[start:end], following, scored_end - start if wanted else 0)
