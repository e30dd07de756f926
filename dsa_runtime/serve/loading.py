"""What answers on the server's port while the model loads."""

import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from dsa_runtime.serve.logs import RequestLog
from dsa_runtime.serve.refusal import Refusal, openai_error


async def _refuse(scope: Scope, receive: Receive, send: Send) -> None:
    refusal = Refusal(503, "The model is loading. Try again later.")
    answer = JSONResponse(openai_error(refusal), refusal.status, {"Retry-After": "5", "Connection": "close"})
    await answer(scope, receive, send)


@contextmanager
def answering_503(listener: socket.socket) -> Iterator[None]:
    """Meanwhile, a thread answers every request with 503. The listener stays open, so no later one is refused."""
    app = RequestLog(_refuse)
    config = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_graceful_shutdown=1
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener.dup()],), name="loading", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
