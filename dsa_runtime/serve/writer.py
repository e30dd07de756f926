"""Writes answers: a small one on the event loop, and a large one on a helper thread, so that no stream waits for it."""

import asyncio
import io
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.serve.async_engine import Job
from dsa_runtime.serve.protocol import Answer, Json

MAX_TOKENS_ON_LOOP = 5000  # their alternatives included; each takes some microseconds
WRITER_THREADS = 2  # few, since each competes with the engine's thread for the GIL


class AnswerWriter:
    """Calls the methods of an `Answer` whose work grows with the output."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(WRITER_THREADS, thread_name_prefix="writer")

    async def add(self, answer: Answer, job: Job, number: int, first: int, deltas: Sequence[Delta]) -> str:
        """`Answer.add`, for the job's request `number`."""
        tokens = _tokens_to_write(job.collectors[number], first, len(deltas))
        if tokens * len(job.collectors) <= MAX_TOKENS_ON_LOOP:  # one step may bring as much for each request
            return answer.add(number, first, deltas)
        return await asyncio.get_running_loop().run_in_executor(self._threads, answer.add, number, first, deltas)

    async def whole(self, answer: Answer, job: Job, more_fields: Json) -> str:
        """`Answer.whole` with some more fields, as JSON."""
        tokens = sum(_tokens_to_write(collector, 0, len(collector.deltas)) for collector in job.collectors)
        if tokens <= MAX_TOKENS_ON_LOOP:
            return json.dumps(answer.whole() | more_fields)
        return await asyncio.get_running_loop().run_in_executor(self._threads, _encode_in_parts, answer, more_fields)


def _tokens_to_write(collector: OutputCollector, first: int, deltas: int) -> int:
    """The tokens and alternatives in that many of a request's deltas. Its first delta brings any scored prompt."""
    tokens = deltas
    if first == 0:
        tokens += len(collector.prompt_logprobs)
    return tokens * (1 + collector.request.params.top_logprobs)


def _encode_in_parts(answer: Answer, more_fields: Json) -> str:
    """Unlike `json.dumps`, this lets other threads have the GIL meanwhile."""
    parts = json.JSONEncoder().iterencode(answer.whole() | more_fields)
    text = io.StringIO()
    text.writelines(parts)
    return text.getvalue()
