"""Runs the endpoint until it is told to stop."""

import gc
import os
import socket
import sys
from collections.abc import Mapping
from typing import Any

from dsa_runtime.config.settings import ServeSettings
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.errors import DsaError
from dsa_runtime.serve.async_engine import AsyncEngine
from dsa_runtime.serve.defaults import describe_defaults

KEY_VARIABLE = "DSA_RUNTIME_API_KEY"


def _bind(settings: ServeSettings) -> socket.socket:
    """The listening socket. It is made before the weights load, so that a port in use is found at once."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except (OSError, UnicodeError, TypeError) as error:
        raise DsaError(
            f"Cannot listen on {settings.host}, port {settings.port}: {error}. Set serve.host or serve.port."
        ) from error


def serve(config: Mapping[Any, Any]) -> None:
    try:
        from dsa_runtime.serve.server import Server
    except ModuleNotFoundError as error:
        raise DsaError(f"serve needs {error.name}. Install the extra, as in: pip install '.[serve]'") from error
    if (key := os.environ.get(KEY_VARIABLE)) is not None and not (key := key.strip()):
        raise DsaError(f"{KEY_VARIABLE} is empty. Give it a key, or unset it to serve without one.")
    checked = preflight(config)
    if checked.inputs.tokenizer is None:
        name = checked.config.source.name
        raise DsaError(f"serve needs a tokenizer.json, and {name} has none. Give a model.path that does.")
    if defaults := describe_defaults(checked.inputs):
        print(defaults, file=sys.stderr)
    settings = checked.config.settings.serve
    with _bind(settings) as listener, EngineCore(checked) as core:
        engine = AsyncEngine(core)
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        gc.collect()
        gc.freeze()  # or a full collection would walk all of torch and transformers, while every stream waits
        print(f"serving  http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        Server(engine, key).run_until_stopped(listener)
    if engine.failure is not None:
        raise SystemExit(1)
