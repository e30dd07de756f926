"""The prefill servers that a decode server's operator has listed. No other address is ever called."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

import httpx
import msgspec

from dsa_runtime.serve.disaggregation import wire

ANSWER_SECONDS = 5  # for each call; none of them waits for a step

Answer = TypeVar("Answer")


class HandoffFailed(Exception):
    """The decode server must compute a prompt itself."""

    def __init__(self, outcome: str, cause: str) -> None:
        super().__init__(cause)
        self.outcome = outcome  # as the metrics count it


class Peers:
    """Calls the prefill servers' own routes."""

    def __init__(self, urls: Sequence[str], key: str | None) -> None:
        self._engine_ids: dict[str, str | None] = {url.rstrip("/"): None for url in urls}  # as each last gave it
        headers = {b"x-api-key": key.encode()} if key else {}
        # Without `trust_env`, no proxy in the environment gets the calls.
        self._client = httpx.AsyncClient(headers=headers, timeout=ANSWER_SECONDS, trust_env=False)

    async def find(self, engine_id: str | None) -> str:
        """The listed server that has this id. One that has restarted has a new id, so all are then asked again."""
        if (url := self._known_url(engine_id)) is not None:
            return url
        questions = [asyncio.create_task(self._ask_identity(url)) for url in self._engine_ids]
        try:
            for question in asyncio.as_completed(questions):
                await question
                if (url := self._known_url(engine_id)) is not None:
                    return url
        finally:
            for task in questions:
                task.cancel()
        raise HandoffFailed("unknown_peer", "no server in serve.prefill_peers answers to its remote_engine_id")

    async def claim(self, url: str, handle: str) -> wire.Offer:
        return await self._call("POST", url + wire.CLAIM_ROUTE, wire.Offer, wire.Handle(handle))

    async def release(self, url: str, handle: str) -> None:
        await self._call("POST", url + wire.RELEASE_ROUTE, dict, wire.Handle(handle))

    async def close(self) -> None:
        await self._client.aclose()

    def _known_url(self, engine_id: str | None) -> str | None:
        if engine_id is None:
            return None
        return next((url for url, known_id in self._engine_ids.items() if known_id == engine_id), None)

    async def _ask_identity(self, url: str) -> None:
        with suppress(HandoffFailed):
            self._engine_ids[url] = (await self._call("GET", url + wire.IDENTITY_ROUTE, wire.Identity)).engine_id

    async def _call(self, method: str, url: str, answer_type: type[Answer], body: object = None) -> Answer:
        try:
            response = await self._client.request(method, url, json=msgspec.to_builtins(body))
            if response.status_code == 404:
                raise HandoffFailed("expired", f"{url} does not know the handle, which has expired or been used")
            if response.status_code != 200:
                raise HandoffFailed("broken", f"{url} answered with status {response.status_code}")
            return msgspec.json.decode(response.content, type=answer_type)
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise HandoffFailed("broken", f"{url} did not answer properly ({type(error).__name__})") from error
