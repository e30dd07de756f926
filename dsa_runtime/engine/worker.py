"""A rank other than 0. It builds its share of the model, and carries out rank 0's orders until it is dismissed."""

import io
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist

from dsa_runtime.config.settings import Settings
from dsa_runtime.engine.connect import connect
from dsa_runtime.engine.orders import Orders
from dsa_runtime.engine.setup import Setup
from dsa_runtime.errors import DsaError
from dsa_runtime.parallel.crew import NOTICE_SECONDS
from dsa_runtime.parallel.groups import LOOPBACK, Groups
from dsa_runtime.parallel.line import Line, encode
from dsa_runtime.parallel.rendezvous import join_launched, launched_rank
from dsa_runtime.runner.model_runner import ModelRunner

Inbox = SimpleQueue[dict[str, Any]]


def follow(settings: Settings) -> bool:
    """Under torchrun, on every rank but 0, serve that rank's engine until it closes. Says whether it did."""
    own = settings.parallel
    if rank := launched_rank(own.processes):
        store, line = join_launched(rank, timedelta(seconds=own.timeout_s))
        with _leaving_signals_to_rank_0():
            _serve(rank, lambda: store, line, int(os.environ.get("LOCAL_RANK", 0)))
    return bool(rank)


@contextmanager
def _leaving_signals_to_rank_0() -> Iterator[None]:
    """torchrun and service managers signal every rank, while rank 0 may still drain. Its end then ends this one."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in signal.SIGTERM, signal.SIGINT:
                restore.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield


def _listen(rank: int, line: Line, inbox: Inbox) -> None:
    """It ends the process itself, since the main thread may be waiting in a collective."""
    while (message := line.receive()) is not None and "lost" not in message:
        inbox.put(message)
        if "done" in message:
            return
    cause = "Rank 0 died, or its host was lost" if message is None else message["lost"].rstrip(".")
    try:
        os.write(2, f"dsa-runtime: error: {cause}. Rank {rank} ends.\n".encode())
    finally:
        os._exit(1)


def _serve(rank: int, store: Callable[[], dist.Store], line: Line, gpu: int) -> None:
    """The line is watched before the store is called, which would wait minutes for a dead rank 0."""
    inbox = Inbox()
    listener = threading.Thread(target=_listen, args=(rank, line, inbox), daemon=True)
    listener.start()
    try:
        with redirect_stderr(io.StringIO()):  # rank 0 reports progress for all
            _work(rank, store(), line, gpu, inbox)
    except Exception as error:
        if not isinstance(error, DsaError):  # if another rank's death caused it, that news should come first
            time.sleep(NOTICE_SECONDS)
        line.send(encode(error=str(error) if isinstance(error, DsaError) else f"{type(error).__name__}: {error}"))
        listener.join()  # leaving now would make the others fail, and be blamed
        raise
    line.close()


def _work(rank: int, store: dist.Store, line: Line, gpu: int, inbox: Inbox) -> None:
    start = inbox.get()
    torch.set_num_threads(start["threads"])
    if start["settings"]["device"] != "cpu" and (gpus := torch.cuda.device_count()):
        if gpu >= gpus:
            raise DsaError(f"Its host has {gpus} GPUs, and none is left for it. Start fewer processes there.")
        torch.cuda.set_device(gpu)
    setup = Setup(start["settings"], rank)
    line.send(encode(ready=True))

    groups = Groups()
    connect(setup, groups, store)
    line.send(encode(free_bytes=setup.machine.free_bytes_now()))
    setup.fit(inbox.get()["free_bytes"])
    runner = ModelRunner(setup, groups)
    line.send(encode(built=True))
    inbox.get().pop("capture")
    line.send(encode(streams=runner.capture()))
    inbox.get().pop("load")
    runner.load_weights()
    line.send(encode(loaded=True))

    while "orders" in (message := inbox.get()):
        with nullcontext() if message["replay"] else runner.round.uncaptured():
            runner.launch(Orders.from_json(message["orders"]))
    runner.close()
    groups.shut_down()


def main() -> None:
    rank, port, descriptor, gpu = map(int, sys.argv[1:])
    with _leaving_signals_to_rank_0():
        _serve(rank, partial(dist.TCPStore, LOOPBACK, port), Line(socket.socket(fileno=descriptor)), gpu)
