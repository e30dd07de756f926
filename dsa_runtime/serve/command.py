"""Runs the endpoint until it is told to stop."""

import gc
import os
import socket
import sys
from collections.abc import Mapping
from typing import Any

from dsa_runtime.config.settings import ServeSettings
from dsa_runtime.engine.setup import Setup
from dsa_runtime.errors import DsaError
from dsa_runtime.serve.pump import Pump

KEY_VARIABLE = "DSA_RUNTIME_API_KEY"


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
        from dsa_runtime.serve.server import Server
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
        gc.collect()
        gc.freeze()  # or a full collection would walk all of torch and transformers, while every stream waits
        print(f"serving  http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        Server(pump, key).run_until_stopped(listener)
    if pump.failure is not None:
        raise SystemExit(1)
