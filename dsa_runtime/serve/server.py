"""uvicorn, set up to share a process with an engine."""

import asyncio
import signal
import socket
import sys

import uvicorn

from dsa_runtime.serve.app import make_app
from dsa_runtime.serve.async_engine import AsyncEngine

SWITCH_SECONDS = 2e-4  # Python's default would let the event loop keep the engine waiting for longer than a round
LAST_WORDS_SECONDS = 5  # after the drain, for telling the open calls that they were cut short


class Server(uvicorn.Server):
    """Serves one engine, and lets its open calls finish before it shuts down."""

    def __init__(self, engine: AsyncEngine, key: str | None) -> None:
        self.engine = engine
        self.drain_s = engine.core.config.settings.serve.drain_s
        patience = self.drain_s + LAST_WORDS_SECONDS
        super().__init__(uvicorn.Config(make_app(engine, key), log_level="warning", timeout_graceful_shutdown=patience))

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in sockets or ():  # connections inherit it; without it a small chunk can wait 40 ms
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        interval = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            super().run(sockets)
        finally:
            sys.setswitchinterval(interval)

    def run_until_stopped(self, listener: socket.socket) -> None:
        # uvicorn raises the signal again once it has drained, and the engine must still close after that.
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "should_exit", True))
        try:
            self.run([listener])
        finally:
            signal.signal(signal.SIGTERM, previous)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if calls := len(self.engine.jobs):
            print(
                f"draining {calls} open, for up to {self.drain_s} s; Ctrl-C ends at once", file=sys.stderr, flush=True
            )
        asyncio.get_running_loop().call_later(self.drain_s, self.engine.abort_all)
        await super().shutdown(sockets)
