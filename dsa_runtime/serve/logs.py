"""The server's log: where it goes, and its line for each HTTP request."""

import logging
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Full, Queue
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dsa_runtime.serve.async_engine import Job

log = logging.getLogger(__name__)

STANDARD_ERROR = 2
MAX_WAITING_LINES = 10_000
FLUSH_SECONDS = 1  # that the last lines get, before the process ends
MAX_LOGGED_CHARACTERS = 200  # of a method or a path
SAFE_REQUEST_ID = re.compile(r"[A-Za-z0-9._:/+=-]{1,128}")
PROBES = "/health", "/metrics"
CALLER_LEFT = 499  # nginx's status for a caller that left before any was sent


class BackgroundHandler(logging.Handler):
    """Writes to standard error from a thread. If the reader is stuck or gone, lines are lost and no one waits."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: Queue[str | None] = Queue(MAX_WAITING_LINES)
        self._writer = threading.Thread(target=self._write_lines, name="log", daemon=True)
        self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(Full):
            self._lines.put_nowait(self.format(record))

    def finish(self) -> None:
        """Write the lines that wait, and end the thread."""
        with suppress(Full):
            self._lines.put_nowait(None)
        self._writer.join(FLUSH_SECONDS)

    def _write_lines(self) -> None:
        while (line := self._lines.get()) is not None:
            unwritten = f"{line}\n".encode(errors="backslashreplace")
            with suppress(OSError):
                while unwritten:  # not through sys.stderr, whose lock a stuck write would keep
                    written = os.write(STANDARD_ERROR, unwritten)
                    unwritten = unwritten[written:]


@contextmanager
def logging_in_background() -> Iterator[None]:
    """Send the server's lines, and the warnings of the libraries under it, to a `BackgroundHandler`."""
    handler = BackgroundHandler()
    root = logging.getLogger()
    server_log = logging.getLogger("dsa_runtime.serve")
    previous_level = server_log.level
    root.addHandler(handler)
    server_log.setLevel(logging.INFO)
    try:
        yield
    finally:
        server_log.setLevel(previous_level)
        root.removeHandler(handler)
        handler.finish()


class RequestLog:
    """ASGI middleware that gives each HTTP request an `X-Request-Id`, and logs a line when it ends.

    A handler that starts a job leaves it in `request.state.job`, and the line then has its counts of tokens.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.perf_counter()
        request_id = _request_id(scope)
        state = scope.setdefault("state", {})
        status = None

        async def receive_part() -> Message:
            nonlocal status
            message = await receive()
            if message["type"] == "http.disconnect":
                status = status or CALLER_LEFT
            return message

        async def send_part(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = status or message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self.app(scope, receive_part, send_part)
        finally:
            is_quiet_probe = scope["path"] in PROBES and status == 200
            if not is_quiet_probe:
                fields: dict[str, object] = {
                    "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
                    "id": request_id,
                    "method": _escaped(scope["method"]),
                    "path": _escaped(scope["path"]),
                    "status": status,
                    "seconds": f"{time.perf_counter() - arrived:.3f}",
                }
                if "job" in state:
                    fields |= _job_fields(state["job"])
                log.info("request  %s", " ".join(f"{name}={value}" for name, value in fields.items()))


def _request_id(scope: Scope) -> str:
    given = Headers(scope=scope).get("x-request-id", "")
    return given if SAFE_REQUEST_ID.fullmatch(given) else secrets.token_hex(16)


def _escaped(text: str) -> str:
    return quote(text[:MAX_LOGGED_CHARACTERS], errors="replace")


def _job_fields(job: Job) -> dict[str, object]:
    collectors = job.collectors
    # A request that has not ended yet has lost its caller, and is about to be aborted.
    reasons = {"error" if collector.error else collector.finish_reason or "abort" for collector in collectors}
    return {
        "prompt_tokens": sum(len(collector.request.prompt) for collector in collectors),
        "cached_tokens": sum(collector.cached_tokens for collector in collectors),
        "output_tokens": sum(collector.generated_tokens for collector in collectors),
        "finish": ",".join(sorted(reasons)),
    }
