"""Runs the endpoint until it is told to stop."""

import os
import signal
import socket
import sys
from collections.abc import Mapping
from typing import Any

from dsa_runtime.config import ServeSettings
from dsa_runtime.engine.setup import Setup
from dsa_runtime.errors import DsaError
from dsa_runtime.serve.pump import Pump

KEY_VARIABLE = "DSA_RUNTIME_API_KEY"
SWITCH_SECONDS = 2e-4  # Python's default would let the event loop keep the engine waiting for longer than a round


def _bind(own: ServeSettings) -> socket.socket:
    """Before the weights load, so that a port in use is found at once. Calls wait in its backlog meanwhile."""
    family = socket.AF_INET6 if ":" in own.host else socket.AF_INET
    try:
        return socket.create_server((own.host, own.port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        raise DsaError(
            f"Cannot listen on {own.host}, port {own.port}: {error}. Set serve.host or serve.port."
        ) from error


def serve(config: Mapping[Any, Any]) -> None:
    try:
        import uvicorn

        from dsa_runtime.serve.app import make_app
    except ModuleNotFoundError as error:
        raise DsaError(f"serve needs {error.name}. Install the extra, as in: pip install '.[serve]'") from error
    if (key := os.environ.get(KEY_VARIABLE)) is not None and not (key := key.strip()):
        raise DsaError(f"{KEY_VARIABLE} is empty. Give it a key, or unset it to serve without one.")
    setup = Setup(config)
    if setup.intake.tokenizer is None:
        raise DsaError(f"serve needs a tokenizer.json, and {setup.source.name} has none. Give a model.path that does.")
    own = setup.settings.serve
    with _bind(own) as listener, Pump(setup) as pump:
        host = f"[{own.host}]" if ":" in own.host else own.host
        print(f"serving  http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        options = uvicorn.Config(make_app(pump, key), log_level="warning", timeout_graceful_shutdown=own.drain_s)
        server, interval = uvicorn.Server(options), sys.getswitchinterval()
        # uvicorn raises the signal again once it has drained, and the engine must still close after that.
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        sys.setswitchinterval(SWITCH_SECONDS)
        try:
            server.run([listener])
        finally:
            sys.setswitchinterval(interval)
            signal.signal(signal.SIGTERM, previous)
