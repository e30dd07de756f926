"""The trials of an arm that is a running server. Its tokenizer is unknown, so prompts are text."""

import asyncio
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

from dsa_runtime.config.settings import AbSettings
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.prompt_file import PromptLine, read_prompts
from dsa_runtime.tools.ab import refusals, validity
from dsa_runtime.tools.ab.client import Json, Refused, Server, Session
from dsa_runtime.tools.ab.design import CASE_STRIDE, PAIR_STRIDE, REQUEST_STRIDE, SHORT_PROMPTS, Cell, batch_1_cells
from dsa_runtime.tools.ab.outputs import NOT_MEASURED
from dsa_runtime.tools.corpus import documents

ALTERNATIVES = 5  # the most that OpenAI's completions give
PROBES = 8  # prompts from which the characters in a token are estimated
PROBE_CHARACTERS = 400
SHORT_CONTEXT = 1024
MODERATE_CONTEXT = 4096
CHAT_FACTOR = 8  # times ab.new_tokens, since a model may reason first


@dataclass(frozen=True)
class ServerSurvey:
    """What a few small calls show of a server."""

    resolved: dict[str, Any]  # its URL and model, which stand in for an engine's settings
    max_context: int  # or 0 if it does not tell
    characters_per_token: float  # in the corpus
    options: Json  # those of `ignore_eos` and `logprobs` that it takes


@dataclass(frozen=True)
class ServerDesign:
    """Everything that a trial sends. It is the same for both servers."""

    cases: list[PromptLine]
    new_tokens: int
    cells: list[Cell]
    corpus: str
    characters_per_token: float
    max_context: int
    salt: str  # so that no earlier run's prompts are still cached

    def cut(self, start: int, tokens: int) -> str:
        """About `tokens` tokens of text from the character `start` on, wrapping around the corpus's end."""
        start %= len(self.corpus)
        characters = max(int(tokens * self.characters_per_token), 1)
        return "".join(islice(cycle(self.corpus), start, start + characters))

    def estimated_tokens(self, case: PromptLine) -> int:
        if isinstance(case.prompt, str):
            return int(len(case.prompt) / self.characters_per_token)
        return len(case.prompt)

    def prompts(self, cell: Cell, pair: int) -> list[str]:
        """A cell's prompts. Each has a first line that no other has, so that none hits a prefix cache."""
        prompts = []
        for number in range(cell.requests):
            first_line = f"# {pair} {self.cells.index(cell)} {number} {self.salt}\n"
            prompts.append(first_line + self.cut(PAIR_STRIDE * pair + REQUEST_STRIDE * number, cell.prompt_tokens))
        return prompts


async def survey(server: Server) -> ServerSurvey:
    async with server.session() as session:
        corpus = "".join(documents())
        starts = range(0, len(corpus), len(corpus) // PROBES + 1)
        probes = [corpus[start : start + PROBE_CHARACTERS] for start in starts]
        answers = [await session.complete("completions", {"prompt": probe, "max_tokens": 1}) for probe in probes]
        with session.reading("completions"):
            tokens = max(sum(answer["usage"]["prompt_tokens"] for answer in answers), 1)
        options: Json = {}
        for option in ({"ignore_eos": True}, {"logprobs": ALTERNATIVES}):
            try:
                await session.complete("completions", {"prompt": probes[0], "max_tokens": 1, **option})
            except Refused:
                continue
            options |= option
        resolved = {"url": server.url, "model": session.model}
        return ServerSurvey(resolved, session.max_context, sum(map(len, probes)) / tokens, options)


def lay_out(a: ServerSurvey, b: ServerSurvey, settings: AbSettings, lines: Sequence[PromptLine]) -> ServerDesign:
    """Size the cells so that they fit both servers. The cases are the user's `lines`, or else the shipped ones."""
    max_context = min(filter(None, (a.max_context, b.max_context)), default=2**31)
    new = settings.new_tokens
    if max_context <= 4 * new:
        raise DsaError(f"ab.new_tokens={new} is too many for requests of at most {max_context} tokens. Lower it.")
    for line in lines:
        _require_plain_prompt(line)
    long_context = min(settings.long_context, int(0.8 * max_context))  # a prompt's tokens are only estimated
    short_cell, long_cell = batch_1_cells(SHORT_CONTEXT, long_context, new)
    moderate_prompt = max(min(MODERATE_CONTEXT, long_context) - new, 1)
    cells = [short_cell, long_cell, Cell("moderate concurrency", settings.concurrency, moderate_prompt, new)]
    corpus = "".join(documents())
    design = ServerDesign(list(lines), new, cells, corpus, a.characters_per_token, max_context, secrets.token_hex(2))
    if not lines:
        design.cases.extend(_shipped_cases(design, settings.prompts, long_cell.prompt_tokens))
    return design


def _require_plain_prompt(line: PromptLine) -> None:
    if not isinstance(line.prompt, str) and any(isinstance(item, Mapping) for item in line.prompt):
        raise DsaError(f"{line.place}: servers are compared on prompts, and not on messages. Give a prompt.")
    if line.namespace is not None:
        raise DsaError(f"{line.place}: OpenAI's API has no namespace. Leave it out.")


def _shipped_cases(design: ServerDesign, count: int, longest: int) -> list[PromptLine]:
    """Long cases and short ones, in turn. The long ones have 1, 1/2, 1/4 and 1/8 of `longest` tokens."""
    short_prompts = [line.prompt for line in read_prompts(str(SHORT_PROMPTS)) if isinstance(line.prompt, str)]
    cases = []
    for number in range(count):
        if number % 2 and short_prompts:
            prompt = short_prompts.pop(0)
        else:
            halvings = (number // 2) % 4
            prompt = design.cut(CASE_STRIDE * number, longest // 2**halvings)
        cases.append(PromptLine(f"prompt {number + 1}", prompt))
    return cases


def _tokens_and_logprobs(choice: Json) -> Json:
    """A choice's tokens, named by their spelling. Without logprobs and their alternatives, characters stand in."""
    logprobs = choice.get("logprobs") or {}
    tokens, values, alternatives = (logprobs.get(key) or () for key in ("tokens", "token_logprobs", "top_logprobs"))
    if choice["text"] and not (tokens and any(alternatives)):
        return {"token_ids": list(choice["text"]), "logprobs": None, "top_logprobs": None}
    output: Json = {"token_ids": [], "logprobs": [], "top_logprobs": []}
    for token, value, likeliest in zip(tokens, values, alternatives, strict=False):
        output["token_ids"].append(str(token))
        output["logprobs"].append(float(value))
        # JSON has no -inf, so servers may send null.
        finite = [(other, float(logprob)) for other, logprob in (likeliest or {}).items() if logprob is not None]
        output["top_logprobs"].append(finite)
    return output


async def _output(session: Session, case: PromptLine, body: Json, streamed: bool) -> Json:
    """The server's greedy answer to a case, in the form that outputs.py compares."""
    body = body | {"prompt": case.prompt, "temperature": 0}
    with blame(case.place):
        choice = (await session.stream(body)).choice if streamed else await session.complete("completions", body)
    with session.reading("completions"):
        if not isinstance(choice["text"], str):
            raise TypeError("the text is not a string")
        return {
            "prompt": case.prompt if isinstance(case.prompt, str) else None,
            "text": choice["text"],
            "finish_reason": choice["finish_reason"],
            **_tokens_and_logprobs(choice),
        }


async def _measure(session: Session, prompts: list[str], body: Json) -> dict[str, float]:
    """Time requests that all arrive at once. A stream's chunks are taken to have equally many tokens."""
    started = time.perf_counter()
    streams = await asyncio.gather(*(session.stream(body | {"prompt": prompt}) for prompt in prompts))
    seconds = time.perf_counter() - started
    first_token_times = [stream.arrivals[0] - started for stream in streams]
    inter_token_times = []
    for stream in streams:
        tokens_per_chunk = stream.tokens / len(stream.arrivals)
        inter_token_times += [float(gap) / tokens_per_chunk for gap in np.diff(stream.arrivals)]
    figures = {"throughput": sum(stream.tokens for stream in streams) / seconds}
    for name, times in (("ttft", first_token_times), ("itl", inter_token_times or [seconds])):
        for percentile in (50, 95):
            figures[f"{name}_p{percentile}"] = max(float(np.percentile(times, percentile)), 1e-6) * 1e3
    return figures


async def run_trial(server: Server, options: Json, design: ServerDesign, pair: int) -> dict[str, Any]:
    """Time the cells. The first pair also answers the cases, and the requests of validity.py and refusals.py.

    Each case is answered twice: whole, then streamed and from any prefix cache.
    """

    def body_with(option: str) -> Json:
        body = {"max_tokens": design.new_tokens}
        if option in options:
            body[option] = options[option]
        return body

    async with server.session() as session:
        trial: dict[str, Any] = {"path": {"device": NOT_MEASURED}, "cells": {}, "faults": session.faults}
        if pair == 0:
            trial["outputs"] = [
                await _output(session, case, body_with("logprobs"), streamed)
                for streamed in (False, True)
                for case in design.cases
            ]
            chat_tokens = min(CHAT_FACTOR * design.new_tokens, design.max_context // 2)
            trial["valid"] = await validity.count_valid(session, chat_tokens)
            trial["refusals"] = await refusals.find_refusals(session, design.new_tokens)
        timed_body = body_with("ignore_eos") | {"temperature": 0}
        for cell in design.cells:
            trial["cells"][cell.name] = await _measure(session, design.prompts(cell, pair), timed_body)
        return trial
