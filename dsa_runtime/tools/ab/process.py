"""Calls a function in a fresh process.

The processes are forked from a server that has only imported the modules, which saves seconds on each. It has never
touched a GPU, so each gets a context of its own.
"""

import io
import multiprocessing
import signal
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tqdm import tqdm

from dsa_runtime.errors import DsaError

Answer = TypeVar("Answer")
PRELOADED = ["dsa_runtime.tools.ab.trial", "transformers.tokenization_utils_tokenizers", "torch._dynamo"]


def _run_and_send(connection: Connection, function: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C ends
    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed process would leak
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):  # each engine's start-up report
            answer = function(*arguments)
    except DsaError as error:
        answer = DsaError(str(error))
    except Exception as error:
        answer = DsaError(traceback.format_exception_only(error)[-1].strip())
    connection.send(answer)


def in_fresh_process(function: Callable[..., Answer], *arguments: object) -> Answer:
    """Return `function(*arguments)`, computed in a process that is gone by then. Any failure becomes a DsaError."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)  # inherited, or Ctrl-C would break into its imports
    try:
        forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, previous)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_and_send, args=(sender, function, arguments))
    with receiver:
        try:
            process.start()
            sender.close()
            answer = receiver.recv()
            process.join(30)
        except EOFError:
            process.join()
            answer = DsaError(f"its process ended with status {process.exitcode}")
        finally:
            if process.pid is not None:  # its memory must be free before the next one starts
                process.kill()
                process.join()
    if isinstance(answer, DsaError):
        raise answer
    return answer
