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
from dsa_runtime.tools.ab import validity
from dsa_runtime.tools.ab.client import Json, Refused, Server, Session
from dsa_runtime.tools.ab.design import CORPUS, Cell
from dsa_runtime.tools.ab.outputs import NOT_MEASURED
from dsa_runtime.tools.corpus import documents

ALTERNATIVES = 5  # the most that OpenAI's completions give
PROBE_CHARACTERS, SHORT, MODERATE = 400, 1024, 4096
CHAT_FACTOR = 8  # times ab.new_tokens, since a model may reason first


@dataclass(frozen=True)
class Survey:
    resolved: dict[str, Any]
    context: int  # or 0
    characters: float  # in a token of the corpus
    options: Json  # those of `ignore_eos` and `logprobs` that it takes


@dataclass(frozen=True)
class Design:
    cases: list[PromptLine]
    new_tokens: int
    cells: list[Cell]
    text: str
    characters: float
    context: int
    salt: str  # so that no earlier run's prompts are still cached

    def cut(self, start: int, tokens: int) -> str:
        start %= len(self.text)
        return "".join(islice(cycle(self.text), start, start + max(int(tokens * self.characters), 1)))

    def tokens(self, case: PromptLine) -> int:
        """An estimate, for text."""
        return int(len(case.prompt) / (self.characters if isinstance(case.prompt, str) else 1))

    def prompts(self, cell: Cell, pair: int) -> list[str]:
        names = (f"# {pair} {self.cells.index(cell)} {number} {self.salt}\n" for number in range(cell.requests))
        return [name + self.cut(4099 * pair + 1009 * number, cell.prompt_tokens) for number, name in enumerate(names)]


def _corpus() -> str:
    return "".join(documents())


async def survey(server: Server) -> Survey:
    async with server.session() as session:
        text = _corpus()
        probes = [text[start : start + PROBE_CHARACTERS] for start in range(0, len(text), len(text) // 8 + 1)]
        answers = [await session.complete("completions", {"prompt": probe, "max_tokens": 1}) for probe in probes]
        with session.reading("completions"):
            characters = sum(map(len, probes)) / max(sum(answer["usage"]["prompt_tokens"] for answer in answers), 1)
        options: Json = {}
        for option in ({"ignore_eos": True}, {"logprobs": ALTERNATIVES}):
            try:
                await session.complete("completions", {"prompt": probes[0], "max_tokens": 1, **option})
            except Refused:
                continue
            options |= option
        return Survey({"url": server.url, "model": session.model}, session.context, characters, options)


def lay_out(a: Survey, b: Survey, own: AbSettings, lines: Sequence[PromptLine]) -> Design:
    context, new = min(filter(None, (a.context, b.context)), default=2**31), own.new_tokens
    if context <= 4 * new:
        raise DsaError(f"ab.new_tokens={new} is too many for requests of at most {context} tokens. Lower it.")
    long = min(own.long_context, int(0.8 * context))  # a prompt's tokens are only estimated
    sizes = (
        ("batch 1, short", 1, SHORT),
        ("batch 1, long", 1, long),
        ("moderate concurrency", own.concurrency, MODERATE),
    )
    cells = [Cell(name, requests, max(min(length, long) - new, 1), new) for name, requests, length in sizes]
    design = Design(list(lines), new, cells, _corpus(), a.characters, context, secrets.token_hex(2))
    for line in lines:
        if not isinstance(line.prompt, str) and isinstance(next(iter(line.prompt), 0), Mapping):
            raise DsaError(f"{line.place}: servers are compared on prompts, and not on messages. Give a prompt.")
        if line.namespace is not None:
            raise DsaError(f"{line.place}: OpenAI's API has no namespace. Leave it out.")
    short = [line.prompt for line in read_prompts(str(CORPUS)) if isinstance(line.prompt, str)]
    for number in range(0 if lines else own.prompts):
        length = cells[1].prompt_tokens >> number // 2 % 4
        prompt = short.pop(0) if number % 2 and short else design.cut(997 * number, length)
        design.cases.append(PromptLine(f"prompt {number + 1}", prompt))
    return design


def _scores(choice: Json) -> Json:
    """Tokens go by their spelling. Without logprobs and their alternatives, characters stand in for them."""
    scores = choice.get("logprobs") or {}
    if choice["text"] and not (scores.get("tokens") and any(scores.get("top_logprobs") or ())):
        return {"token_ids": list(choice["text"]), "logprobs": None, "top_logprobs": None}
    rows = list(zip(*(scores.get(key) or () for key in ("tokens", "token_logprobs", "top_logprobs")), strict=False))
    return {
        "token_ids": [str(token) for token, _, _ in rows],
        "logprobs": [float(value) for _, value, _ in rows],
        # JSON has no -inf, so servers may send null.
        "top_logprobs": [[(t, float(p)) for t, p in (best or {}).items() if p is not None] for _, _, best in rows],
    }


async def _output(session: Session, case: PromptLine, body: Json, streamed: bool) -> Json:
    body = body | {"prompt": case.prompt, "temperature": 0}
    with blame(case.place):
        choice = (await session.stream(body)).choice if streamed else await session.complete("completions", body)
    with session.reading("completions"):
        prompt = case.prompt if isinstance(case.prompt, str) else None
        return {"prompt": prompt, "text": choice["text"] + "", "finish_reason": choice["finish_reason"]} | _scores(
            choice
        )


async def _measure(session: Session, prompts: list[str], body: Json) -> dict[str, float]:
    """All requests arrive at once. A stream's chunks are taken to have equally many tokens."""
    started = time.perf_counter()
    streams = await asyncio.gather(*(session.stream(body | {"prompt": prompt}) for prompt in prompts))
    seconds, first = time.perf_counter() - started, [stream.arrivals[0] - started for stream in streams]
    gaps = [float(gap) * len(own.arrivals) / own.tokens for own in streams for gap in np.diff(own.arrivals)]
    figures = {"throughput": sum(stream.tokens for stream in streams) / seconds}
    for name, times in (("ttft", first), ("itl", gaps or [seconds])):
        figures |= {f"{name}_p{share}": max(float(np.percentile(times, share)), 1e-6) * 1e3 for share in (50, 95)}
    return figures


async def run_trial(server: Server, options: Json, design: Design, pair: int) -> dict[str, Any]:
    """The first pair also gives the outputs: of each prompt, and of it again, streamed and from any prefix cache."""
    async with server.session() as session:
        trial: dict[str, Any] = {"path": {"device": NOT_MEASURED}, "cells": {}, "faults": session.faults}

        def body(option: str) -> Json:
            return {"max_tokens": design.new_tokens} | ({option: options[option]} if option in options else {})

        if pair == 0:
            trial["outputs"] = [
                await _output(session, case, body("logprobs"), streamed)
                for streamed in (False, True)
                for case in design.cases
            ]
            limit = min(CHAT_FACTOR * design.new_tokens, design.context // 2)
            trial["valid"] = {
                kind: sum([await validity.is_valid(session, kind, city, limit) for city in validity.CITIES])
                for kind in validity.ASKS
            }
        for cell in design.cells:
            trial["cells"][cell.name] = await _measure(
                session, design.prompts(cell, pair), body("ignore_eos") | {"temperature": 0}
            )
        return trial
