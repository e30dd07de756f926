"""uvicorn, set up to share a process with an engine."""

import asyncio
import logging
import signal
import socket
import sys
import time
from types import FrameType

import uvicorn

from dsa_runtime.serve.app import make_app
from dsa_runtime.serve.async_engine import AsyncEngine
from dsa_runtime.serve.connections import CloseWhenCrowded, Connections
from dsa_runtime.serve.disaggregation.choice import make_role
from dsa_runtime.serve.logs import RequestLog

log = logging.getLogger(__name__)

SWITCH_SECONDS = 2e-4  # Python's default would let the event loop keep the engine waiting for longer than a round
LAST_WORDS_SECONDS = 5  # after the drain, for telling the open calls that they were cut short
POLL_SECONDS = 0.1  # between two looks at whether the drain is over
TICKS_PER_SECOND = 10  # of uvicorn's main loop


class Server(uvicorn.Server):
    """Serves one engine until a signal comes or the engine fails, and lets its open calls finish before it ends."""

    def __init__(self, engine: AsyncEngine, key: str | None) -> None:
        self.engine = engine
        self.role = make_role(engine, key)
        self.drain_s = engine.core.config.settings.serve.drain_s
        self.was_interrupted = False  # by Ctrl-C
        self._skip_drain = False
        self._acceptors: list[asyncio.Task[None]] = []
        config = uvicorn.Config(
            self._make_app, factory=True, lifespan="off", ws="none", log_config=None, access_log=False
        )
        super().__init__(config)
        self._key = key
        self.connections = Connections(self.server_state.connections)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        interval = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            super().run(sockets)
        finally:
            sys.setswitchinterval(interval)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to drain. Ctrl-C during the drain ends it."""
        if sig == signal.SIGINT:
            self.was_interrupted = True
            self._skip_drain = self.should_exit
        self.should_exit = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.engine.start()
        for listener in sockets or ():
            self._acceptors.append(asyncio.create_task(self.connections.accept(listener, self._new_protocol)))
        await super().startup(sockets=[])

    async def on_tick(self, counter: int) -> bool:
        """Whether to shut down. uvicorn asks ten times a second."""
        if counter % TICKS_PER_SECOND == 0:
            self.connections.close_idle()
            self.connections.abort_unread()
        return await super().on_tick(counter) or self.engine.failure is not None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.should_exit = True
        for acceptor in self._acceptors:
            acceptor.cancel()
        await asyncio.gather(*self._acceptors, return_exceptions=True)
        if self.engine.jobs:
            log.info("draining %d open, for up to %d s; Ctrl-C ends at once", len(self.engine.jobs), self.drain_s)
        deadline = asyncio.create_task(self._end_drain())
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()
            self.engine.stop()
            await self.role.close()

    async def _end_drain(self) -> None:
        """Wait for as long as calls may finish. Then tell those that are left, and hang up on any that do not read."""
        deadline = time.monotonic() + self.drain_s
        while time.monotonic() < deadline and self._is_worth_draining():
            await asyncio.sleep(POLL_SECONDS)
        self.engine.abandon_jobs()
        await asyncio.sleep(LAST_WORDS_SECONDS)
        self.connections.abort_all()

    def _is_worth_draining(self) -> bool:
        has_failed_its_jobs = self.engine.failure is not None and not self.engine.jobs
        return not (self._skip_drain or self.engine.is_stalled or has_failed_its_jobs)

    def _make_app(self) -> RequestLog:
        app = make_app(self.engine, self._key, self.connections.are_crowded, self.role)
        return RequestLog(CloseWhenCrowded(app, self.connections))

    def _new_protocol(self) -> asyncio.Protocol:
        protocol_type = self.config.http_protocol_class
        return protocol_type(config=self.config, server_state=self.server_state, app_state={})  # type: ignore[call-arg]
