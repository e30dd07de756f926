"""The role `decode`: before a request enters the engine, its prompt's pages are read into the host tier.

The request then finds them there like any other cached prefix. So whatever goes wrong, it only computes more itself.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, Counter

from dsa_runtime.scheduler.host_hits import LEAST_GAIN_TOKENS
from dsa_runtime.scheduler.messages import EngineCoreRequest
from dsa_runtime.scheduler.prefix_exchange import HeldPrefix, NotReserved, PrefixExchange
from dsa_runtime.serve.admission import Admission
from dsa_runtime.serve.async_engine import AsyncEngine, Job
from dsa_runtime.serve.calls import Call
from dsa_runtime.serve.disaggregation import wire
from dsa_runtime.serve.disaggregation.peers import HandoffFailed, Peers
from dsa_runtime.serve.disaggregation.role import TransferringRole, one_request_per_prompt
from dsa_runtime.serve.disaggregation.transport import Read, TransferBroken
from dsa_runtime.serve.metrics import PREFIX
from dsa_runtime.serve.refusal import Refusal

log = logging.getLogger(__name__)

POLL_SECONDS = 0.01  # between two looks at whether another transfer has brought a shared prefix
FAILURES = "not_offered", "unknown_peer", "expired", "mismatch", "no_room", "broken", "timed_out", "flushed"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Fetched:
    """What a handoff has brought of one prompt."""

    prefix: HeldPrefix | None  # None if this server needs nothing of what was offered
    shortfall: str | None = None  # why it must still compute a page or more


Fetch = asyncio.Task[Fetched]


class DecodeRole(TransferringRole):
    """A fetch is never cancelled, since its pages must stay held for as long as NIXL may write to them."""

    def __init__(self, engine: AsyncEngine, key: str | None) -> None:
        super().__init__(engine)
        self.peers = Peers(self.settings.prefill_peers, key)
        self.pages = Counter("received_pages", "Pages read from prefill servers", namespace=PREFIX, registry=None)
        self.recomputed_tokens = Counter(
            "recomputed_tokens", "Tokens of handed-over prompts that were computed again", [], PREFIX, registry=None
        )
        self._tasks: set[asyncio.Task[Any]] = set()  # the loop keeps only weak references
        for outcome in ("received", "not_needed", "partial", *FAILURES):
            self.handoffs.labels(outcome)

    def attach(self, app: FastAPI, admission: Admission, registry: CollectorRegistry) -> None:
        super().attach(app, admission, registry)
        registry.register(self.pages)
        registry.register(self.recomputed_tokens)

    def check(self, call: Call) -> None:
        params = wire.read_params(call.kv_transfer_params)
        if params.do_remote_decode:
            raise self.wrong_role("do_remote_decode")
        prompts = len(one_request_per_prompt(call))
        if params.do_remote_prefill and params.version == wire.VERSION and len(params.handles) != prompts:
            message = f"{wire.FIELD} has {len(params.handles)} handles for {prompts} prompts. Pass it on unchanged."
            raise Refusal(400, message, wire.FIELD)

    async def start(self, call: Call, arrived: float) -> Job:
        params = wire.read_params(call.kv_transfer_params)
        if not params.do_remote_prefill:
            return self.engine.add(call.requests, arrived)

        with self.engine.expecting(len(call.requests)):
            groups = await self.engine.between_steps(partial(self._assign_groups, call))
            deadline = time.monotonic() + self.settings.handoff_s
            fetches = [
                self._spawn(self._fetch(params, number, request, self.exchanges[groups[number]], deadline))
                for number, request in enumerate(one_request_per_prompt(call))
            ]
            await asyncio.wait(fetches, timeout=self.settings.handoff_s)
        job = self.engine.add(call.requests, arrived)
        for fetch in fetches:
            self.handoffs.labels(_outcome(fetch)).inc()
            self._spawn(self._hold_until_begun(fetch, job))
        self._spawn(self._count_recomputed_tokens(call, job))
        return job

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.peers.close()
        await super().close()

    def _assign_groups(self, call: Call) -> list[int]:
        """On the engine's thread: for each prompt, the data-parallel group that its requests will join."""
        schedulers = self.engine.core.schedulers
        firsts = range(0, len(call.requests), call.n)
        return [schedulers.assign(call.requests[first : first + call.n]) for first in firsts]

    def _spawn(self, work: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _hold_until_begun(self, fetch: Fetch, job: Job) -> None:
        """Keep a prefix from eviction while its requests wait in the queue."""
        with suppress(HandoffFailed):
            if (prefix := (await fetch).prefix) is not None:
                await job.has_begun.wait()
                self.release_prefix(prefix)

    async def _count_recomputed_tokens(self, call: Call, job: Job) -> None:
        """A prompt's last token is not counted, since it always runs here."""
        await job.has_begun.wait()
        for collector in job.collectors[:: call.n]:
            if collector.generated_tokens:  # otherwise it was aborted first
                self.recomputed_tokens.inc(len(collector.request.prompt) - 1 - collector.cached_tokens)

    async def _fetch(
        self,
        params: wire.TransferParams,
        number: int,
        request: EngineCoreRequest,
        exchange: PrefixExchange,
        deadline: float,
    ) -> Fetched:
        """Bring one prompt's pages into the host tier, where they are then held. It raises `HandoffFailed`."""
        if params.version != wire.VERSION:
            raise HandoffFailed("mismatch", f"its {wire.FIELD} are not of version {wire.VERSION}")
        handle = params.handles[number]
        if handle is None:
            if len(request.prompt) <= LEAST_GAIN_TOKENS:
                return Fetched(None)
            raise HandoffFailed("not_offered", "the prefill server had no room to keep it")

        url = await self.peers.find(params.remote_engine_id)
        offer = await self.peers.claim(url, handle)
        prefix = None
        try:
            self._require_match(offer, request, url)
            shortfall = await self._shortfall(exchange, request, offer.length, url)
            prefix = await self._reserve(exchange, request, offer.length, deadline)
        finally:
            if prefix is None:
                self._spawn(self._release_unread(url, handle))
        if prefix is None:
            return Fetched(None, shortfall)

        try:
            await self._read(offer, prefix, url, handle)
            if not await self.engine.between_steps(partial(exchange.publish, prefix)):
                raise HandoffFailed("flushed", "the cache was flushed meanwhile")
        except HandoffFailed:
            self.release_prefix(prefix)
            raise
        self.pages.inc(len(prefix.empty["full"]))
        return Fetched(prefix, shortfall)

    def _require_match(self, offer: wire.Offer, request: EngineCoreRequest, url: str) -> None:
        for subject, digest in self.fingerprint.items():
            if offer.fingerprint.get(subject) != digest:
                raise HandoffFailed("mismatch", f"{url} has another {subject}")
        if offer.prompt_digest != wire.prompt_digest(request) or not 0 < offer.length < len(request.prompt):
            raise HandoffFailed("mismatch", f"{url} keeps another prompt or cache_salt under that handle")
        for name, component in self.exchanges[0].host.components.items():
            if set(offer.addresses.get(name, ())) != set(component.needs(offer.length)):
                raise HandoffFailed("mismatch", f"{url} offers other pages than the prompt needs")

    async def _shortfall(
        self, exchange: PrefixExchange, request: EngineCoreRequest, length: int, url: str
    ) -> str | None:
        """The cause to log, if an offer of this length and the own cache both lack a page or more of a prompt."""
        enough = len(request.prompt) - LEAST_GAIN_TOKENS
        if length >= enough or request.params.prompt_logprobs:
            return None
        cached = await self.engine.between_steps(partial(exchange.cached_tokens, request.namespace, request.prompt))
        if cached >= enough:
            return None
        return f"{url} kept only {length:,} of its {len(request.prompt):,} tokens; raise cache.host_tokens there"

    async def _reserve(
        self, exchange: PrefixExchange, request: EngineCoreRequest, length: int, deadline: float
    ) -> HeldPrefix | None:
        if request.params.prompt_logprobs:  # it runs its whole prompt
            return None
        reserve = partial(exchange.reserve, request.namespace, request.prompt, length)
        while (reserved := await self.engine.between_steps(reserve)) is NotReserved.ARRIVING:
            if time.monotonic() > deadline:
                raise HandoffFailed("timed_out", "an earlier transfer of its prefix has not ended")
            await asyncio.sleep(POLL_SECONDS)
        if reserved is NotReserved.NO_ROOM:
            raise HandoffFailed("no_room", "the host tier has no room for it; raise cache.host_tokens")
        return reserved if isinstance(reserved, HeldPrefix) else None

    async def _read(self, offer: wire.Offer, prefix: HeldPrefix, url: str, handle: str) -> None:
        """Fill a prefix's empty units. They are right only if the peer then says that it had held its own till then."""
        memory = self.memory
        reads = [
            Read(offer.addresses[name][number], memory.address(name, prefix.group, unit), memory.record_bytes[name])
            for name, units in prefix.empty.items()
            for number, unit in units.items()
        ]
        if reads:
            try:
                await self.transport.read(offer.nixl_metadata, reads)
            except TransferBroken as error:
                self._spawn(self._release_unread(url, handle))
                raise HandoffFailed("broken", f"the transfer from {url} broke off ({error})") from error
        await self.peers.release(url, handle)

    async def _release_unread(self, url: str, handle: str) -> None:
        with suppress(HandoffFailed):  # then the handle expires
            await self.peers.release(url, handle)


def _outcome(fetch: Fetch) -> str:
    """What has become of a fetch by the time that its request must start. A failure is also logged."""
    try:
        if not fetch.done():
            raise HandoffFailed("timed_out", "its pages did not arrive within serve.handoff_s")
        fetched = fetch.result()
    except HandoffFailed as failure:
        log.warning("A prompt is computed here, since %s.", failure)
        return failure.outcome
    if fetched.shortfall is not None:
        log.warning("A part of a prompt is computed here, since %s.", fetched.shortfall)
        return "partial"
    return "not_needed" if fetched.prefix is None else "received"
