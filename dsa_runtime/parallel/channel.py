"""A connection between rank 0 and one other rank, which carries whole messages and notices a silent host."""

import socket
import struct
from contextlib import suppress

SILENT_SECONDS = 30  # after which a host that answers nothing counts as lost
MAX_MESSAGE_BYTES = 2**30
_LENGTH = struct.Struct("!I")


class Channel:
    """One thread may receive while another sends."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._reader = connection.makefile("rb")
        if connection.family != socket.AF_UNIX:
            # The kernel answers the probes, so a process that is only slow or paused stays alive.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * SILENT_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, message: bytes) -> None:
        """If the channel has closed, that is left for its reader to find."""
        with suppress(OSError):
            self._socket.sendall(_LENGTH.pack(len(message)) + message, socket.MSG_NOSIGNAL)

    def receive(self, max_bytes: int = MAX_MESSAGE_BYTES) -> bytes | None:
        """The next message. None once the channel has closed, or if the message is longer than `max_bytes`."""
        try:
            [length] = _LENGTH.unpack(self._reader.read(_LENGTH.size))
            if length > max_bytes:
                return None
            message = self._reader.read(length)
        except (OSError, ValueError, struct.error):
            return None
        return message if len(message) == length else None

    def close(self) -> None:
        """It also wakes a thread that is sending or receiving."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._socket.close()
