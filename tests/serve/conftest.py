import socket
import threading
import time
from contextlib import contextmanager

import pytest

from dsa_runtime.config.compose import compose
from dsa_runtime.engine.core import EngineCore
from dsa_runtime.engine.preflight import preflight
from dsa_runtime.serve.async_engine import AsyncEngine
from dsa_runtime.serve.server import Server
from tests.serve.agents import TEMPLATE


@pytest.fixture(scope="session")
def serving():
    """A real server on a free port, in this process so that tests can look into its engine."""

    @contextmanager
    def start(*overrides, key=None):
        config = compose(["model.dtype=float32", "serve.name=demo", *overrides])
        with socket.create_server(("127.0.0.1", 0)) as listener, EngineCore(preflight(config)) as core:
            served = AsyncEngine(core)
            server = Server(served, key)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            (thread := threading.Thread(target=server.run, args=([listener],))).start()
            while not server.started and thread.is_alive():
                time.sleep(0.01)
            served.server = server
            try:
                yield url, served
            finally:
                server.should_exit = True
                thread.join()

    return start


@pytest.fixture(scope="module")
def agent_server(serving, tmp_path_factory):
    """A server with a key, a small context, and a template that takes tools."""
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with serving(f"serve.chat_template='{template}'", "cache.tokens=512", "spec=none", key="secret") as server:
        yield server
