"""Accepts connections while the process has descriptors for them, and closes those that no one uses."""

import asyncio
import logging
import os
import resource
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger(__name__)

BACKLOG = 2048  # connections that the kernel holds until they are accepted
ENGINE_DESCRIPTORS = 64  # left to the rest of the process: a compilation opens files
SPARE_CONNECTIONS = 64  # at most so many are kept from calls, for /health and for saying 429
HEADER_SECONDS = 10  # that an open connection has to send a request's headers
UNREAD_SECONDS = 300  # for which a caller may leave its answer unread
DISCARD_SECONDS = 1  # spent on reading the body of a call that is refused
POLL_SECONDS = 0.01  # between two looks for a free descriptor


def raise_descriptor_limit() -> None:
    """Take all the descriptors that the hard limit allows. The soft limit is often 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # some systems refuse a soft limit of infinity
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class Connections:
    """The open connections of one server.

    It accepts them in place of asyncio, which would go on until no descriptor is left, not even for the engine.
    """

    def __init__(self, protocols: Collection[Any]) -> None:
        """`protocols` is uvicorn's live set, with one member for each connection."""
        soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        in_use = len(os.listdir("/dev/fd"))
        self.max_open = max(soft_limit - in_use - ENGINE_DESCRIPTORS, 4)
        self.max_calls = self.max_open - min(SPARE_CONNECTIONS, self.max_open // 4)
        self._protocols = protocols
        self._opening: set[asyncio.Task[Any]] = set()
        self._idle_since: dict[tuple[Any, Any], float] = {}  # by a connection and its latest request
        self._unread_since: dict[tuple[Any, int], float] = {}  # by a connection and the bytes that wait to be sent

    def are_crowded(self) -> bool:
        """Whether only spare connections are left, which no call may keep."""
        return len(self._protocols) > self.max_calls

    async def accept(self, listener: socket.socket, new_protocol: Callable[[], asyncio.Protocol]) -> None:
        """Accept connections until the task is cancelled."""
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        listener.listen(BACKLOG)
        # Connections inherit this. Without it a small chunk can wait 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            while len(self._protocols) + len(self._opening) >= self.max_open:
                await asyncio.sleep(POLL_SECONDS)
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:
                log.warning("Cannot accept a connection: %s.", error)
                await asyncio.sleep(1)
                continue
            opening = asyncio.create_task(loop.connect_accepted_socket(new_protocol, connection))
            self._opening.add(opening)
            opening.add_done_callback(self._opening.discard)

    def close_idle(self) -> None:
        """Close those that have had no request to answer for `HEADER_SECONDS`. uvicorn would wait for ever."""
        now = time.monotonic()
        idle = [
            (protocol, protocol.cycle)
            for protocol in self._protocols
            if protocol.cycle is None or protocol.cycle.response_complete
        ]
        self._idle_since = {key: self._idle_since.get(key, now) for key in idle}
        for (protocol, _), since in self._idle_since.items():
            if now - since > HEADER_SECONDS:
                protocol.transport.close()  # which first sends what is left of an answer

    def abort_unread(self) -> None:
        """Drop those whose callers have read nothing for `UNREAD_SECONDS`. Each holds an answer and a descriptor."""
        now = time.monotonic()
        unread = [
            (protocol, unsent_bytes)
            for protocol in self._protocols
            if (unsent_bytes := protocol.transport.get_write_buffer_size())
        ]
        self._unread_since = {key: self._unread_since.get(key, now) for key in unread}
        for (protocol, _), since in self._unread_since.items():
            if now - since > UNREAD_SECONDS:
                protocol.transport.abort()

    def abort_all(self) -> None:
        for protocol in list(self._protocols):
            protocol.transport.abort()


class CloseWhenCrowded:
    """ASGI middleware that keeps no connection alive while descriptors are short."""

    def __init__(self, app: ASGIApp, connections: Connections) -> None:
        self.app = app
        self.connections = connections

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body_has_ended = False

        async def receive_part() -> Message:
            nonlocal body_has_ended
            message = await receive()
            body_has_ended = not message.get("more_body")
            return message

        async def send_part(message: Message) -> None:
            if message["type"] == "http.response.start" and self.connections.are_crowded():
                message["headers"] = [*message["headers"], (b"connection", b"close")]
                # Closing on an unread body resets the connection, and the caller may never see the status.
                with suppress(TimeoutError):
                    async with asyncio.timeout(DISCARD_SECONDS):
                        while not body_has_ended:
                            await receive_part()
            await send(message)

        await self.app(scope, receive_part, send_part)
