"""Runs the endpoint until it is told to stop."""

import gc
import logging
import os
import socket
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NoReturn

from dsa_runtime.config.settings import ServeSettings
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.errors import DsaError
from dsa_runtime.serve.defaults import describe_defaults

log = logging.getLogger(__name__)

KEY_VARIABLE = "DSA_RUNTIME_API_KEY"
ENDING_SECONDS = 5  # for ending the other ranks while a step hangs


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
        from dsa_runtime.serve.async_engine import AsyncEngine
        from dsa_runtime.serve.connections import raise_descriptor_limit
        from dsa_runtime.serve.disaggregation.choice import require_possible_role
        from dsa_runtime.serve.loading import answering_503
        from dsa_runtime.serve.logs import logging_in_background
        from dsa_runtime.serve.server import Server
    except ModuleNotFoundError as error:
        raise DsaError(f"serve needs {error.name}. Install the extra, as in: pip install '.[serve]'") from error
    if (key := os.environ.get(KEY_VARIABLE)) is not None and not (key := key.strip()):
        raise DsaError(f"{KEY_VARIABLE} is empty. Give it a key, or unset it to serve without one.")
    checked = preflight(config)
    require_possible_role(checked.config.settings)
    if checked.inputs.tokenizer is None:
        name = checked.config.source.name
        raise DsaError(f"serve needs a tokenizer.json, and {name} has none. Give a model.path that does.")
    if defaults := describe_defaults(checked.inputs):
        print(defaults, file=sys.stderr)
    settings = checked.config.settings.serve
    with _bind(settings) as listener, ExitStack() as stack:
        raise_descriptor_limit()
        with logging_in_background():
            with answering_503(listener):
                core = stack.enter_context(EngineCore(checked))
                gc.collect()
                gc.freeze()  # or a full collection would walk all of torch and transformers, while every stream waits
            engine = AsyncEngine(core)
            server = Server(engine, key)
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            log.info("chat     %s", checked.inputs.tokenizer.chat.summary())
            log.info("serving  http://%s:%d/v1", host, listener.getsockname()[1])
            server.run([listener])
            if engine.is_running:
                log.error("A step has not ended, so the server exits without it.")
        if engine.is_running:
            _exit_during_a_step(core)
    if engine.failure is not None:
        raise SystemExit(1)
    if server.was_interrupted:
        raise KeyboardInterrupt


def _exit_during_a_step(core: EngineCore) -> NoReturn:
    """End all ranks and this process. Closing the engine, or Python's usual exit, would wait for the step."""
    ending = threading.Thread(target=core.end_other_ranks, args=("The server ended during a step",), daemon=True)
    ending.start()
    ending.join(ENDING_SECONDS)
    os._exit(1)
