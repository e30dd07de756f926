"""The connection between rank 0 and another rank. It carries orders, and by closing it tells of a death."""

import json
import socket
from contextlib import suppress
from typing import Any

SILENT_SECONDS = 30  # after which a host that does not answer counts as lost


class Line:
    """JSON, a message on each line."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._reader = connection, connection.makefile("rb")
        if connection.family != socket.AF_UNIX:
            # The kernel answers the probes, so a process that is only slow or paused stays alive.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (
                (socket.TCP_NODELAY, 1),
                (socket.TCP_KEEPIDLE, 5),
                (socket.TCP_KEEPINTVL, 5),
                (socket.TCP_USER_TIMEOUT, 1000 * SILENT_SECONDS),
            ):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, message: bytes) -> None:
        """A closed line is left for the reader to find."""
        with suppress(OSError):
            self._socket.sendall(message, socket.MSG_NOSIGNAL)

    def receive(self) -> dict[str, Any] | None:
        """None once the line has closed."""
        try:
            return json.loads(self._reader.readline())
        except (OSError, ValueError):
            return None

    def close(self) -> None:
        """It also wakes a thread that is sending or receiving."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._socket.close()


def encode(**message: object) -> bytes:
    return json.dumps(message).encode() + b"\n"
