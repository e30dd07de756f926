"""A rank other than 0. It builds its share of the model, and carries out rank 0's commands until it is dismissed."""

import io
import json
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, redirect_stderr
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

import torch
import torch.distributed as dist

from dsa_runtime.config.compose import parse
from dsa_runtime.config.settings import Settings
from dsa_runtime.engine import protocol
from dsa_runtime.engine.connect import connect, connecting
from dsa_runtime.engine.preflight import configure_rank
from dsa_runtime.engine.workers import NOTICE_SECONDS
from dsa_runtime.errors import DsaError
from dsa_runtime.parallel.channel import Channel
from dsa_runtime.parallel.groups import LOOPBACK, Groups
from dsa_runtime.parallel.rendezvous import join_launched, launched_rank
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.runner.memory_plan import plan_memory
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.runner.pending import PendingStep
from dsa_runtime.scheduler.output import StepOutput
from dsa_runtime.weights.checkpoint import open_folders

Expected = TypeVar("Expected", bound=protocol.Command)


class Worker:
    """One rank's end of its channel to rank 0."""

    def __init__(self, rank: int, channel: Channel, gpu: int) -> None:
        self.rank = rank
        self.channel = channel
        self.gpu = gpu
        self._commands = SimpleQueue[protocol.Command]()
        self._answering = threading.Lock()  # copies are reported by a thread of their own

    def serve(self, open_store: Callable[[], dist.Store]) -> None:
        """The channel is watched before the store is opened, which would wait minutes for a dead rank 0."""
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        with _leaving_signals_to_rank_0():
            try:
                with redirect_stderr(io.StringIO()):  # rank 0 reports progress for all
                    self._run_steps(self._start(open_store()))
            except Exception as error:
                self._report(error)
                listener.join()  # leaving now would make the others fail, and be blamed
                raise
        self.channel.close()

    def _start(self, store: dist.Store) -> ModelRunner:
        start = self._expect(protocol.Start)
        torch.set_num_threads(start.threads)
        settings = parse(json.loads(start.settings))
        if settings.device != "cpu":
            self._take_gpu()
        config = configure_rank(settings, self.rank)
        memory = plan_memory(config)
        download_weights(config)
        self._answer(protocol.Done())

        self._expect(protocol.Connect)
        groups = Groups()
        with connecting(config, groups):
            connect(config, groups, store)
        self._answer(protocol.FreeMemory(config.machine.free_bytes_now()))

        free_bytes = self._expect(protocol.BuildModel).free_bytes
        runner = ModelRunner(config, memory.once_connected(free_bytes).require_capacity(config), groups)
        self._answer(protocol.Done())

        self._expect(protocol.Capture)
        self._answer(protocol.Streams(runner.capture()))

        self._expect(protocol.LoadWeights)
        runner.load_weights()
        self._answer(protocol.Done())
        return runner

    def _run_steps(self, runner: ModelRunner) -> None:
        launched: deque[PendingStep] = deque(maxlen=2)
        with ExitStack() as uncaptured:
            while not isinstance(command := self._commands.get(), protocol.Dismiss):
                match command:
                    case protocol.Launch():
                        latest = runner.launch(command.step)
                        launched.append(latest)
                        if latest.copies is not None:
                            latest.copies.add_done_callback(self._report_copies)
                    case protocol.SendOutput():
                        self._answer(protocol.RankOutput(_output(runner, launched[-1 if command.is_latest else -2])))
                    case protocol.Rehearse():
                        runner.rehearse_round(command.requests, command.max_seq_len, command.width)
                    case protocol.UseGraphs(enabled=False):
                        uncaptured.enter_context(runner.uncaptured())
                    case protocol.UseGraphs(enabled=True):
                        uncaptured.close()
        runner.close()
        runner.groups.shut_down()

    def _take_gpu(self) -> None:
        gpus = torch.cuda.device_count()
        if not gpus:
            return
        if self.gpu >= gpus:
            raise DsaError(f"Its host has {gpus} GPUs, and none is left for it. Start fewer processes there.")
        torch.cuda.set_device(self.gpu)

    def _expect(self, expected: type[Expected]) -> Expected:
        command = self._commands.get()
        assert isinstance(command, expected)
        return command

    def _answer(self, answer: protocol.Answer) -> None:
        with self._answering:
            self.channel.send(protocol.encode(answer))

    def _report_copies(self, copies: Future[None]) -> None:
        if (error := copies.exception()) is not None:
            self._report(error)
        else:
            self._answer(protocol.Copied())

    def _report(self, error: BaseException) -> None:
        cause = str(error)
        if not isinstance(error, DsaError):
            cause = f"{type(error).__name__}: {error}"
            time.sleep(NOTICE_SECONDS)  # if another rank's death caused it, that news should come first
        self._answer(protocol.Failed(protocol.sendable(cause)))

    def _listen(self) -> None:
        """On a loss it ends the process itself, since the main thread may be waiting in a collective."""
        cause = "Rank 0 died, or its host was lost"
        while (command := protocol.receive_command(self.channel)) is not None:
            if isinstance(command, protocol.Lost):
                cause = command.cause.rstrip(".")
                break
            self._commands.put(command)
            if isinstance(command, protocol.Dismiss):
                return
        try:
            os.write(2, f"dsa-runtime: error: {cause}. Rank {self.rank} ends.\n".encode())
        finally:
            os._exit(1)


def _output(runner: ModelRunner, pending: PendingStep) -> StepOutput:
    """Rank 0 sees only its own tensor group's fused all-reduce, which leaves nonsense if it has given up waiting."""
    output = pending.output()
    if runner.groups.fused is not None and runner.groups.fused.kernel.failed:
        raise DsaError("A step took longer than parallel.timeout_s, so some rank of its group is stuck.")
    return output


def download_weights(config: RunnerConfig) -> bool:
    """Fetch the shards of a model or a drafter on the hub, unless they are at hand. Says whether there is one."""
    sources = [source for source in (config.source, config.source.drafter) if source is not None]
    if config.settings.model.weights == "random" or all(source.hub_id is None for source in sources):
        return False
    open_folders(config.source)
    return True


def follow(settings: Settings) -> bool:
    """Under torchrun, on every rank but 0, serve that rank's engine until it closes. Says whether it did."""
    rank = launched_rank(settings.parallel.processes)
    if not rank:
        return False
    store, channel = join_launched(rank, timedelta(seconds=settings.parallel.timeout_s))
    Worker(rank, channel, gpu=int(os.environ.get("LOCAL_RANK", 0))).serve(lambda: store)
    return True


def main() -> None:
    """That of a worker which rank 0 has started."""
    rank, port, descriptor, gpu = map(int, sys.argv[1:])
    channel = Channel(socket.socket(fileno=descriptor))
    Worker(rank, channel, gpu).serve(partial(dist.TCPStore, LOOPBACK, port))


@contextmanager
def _leaving_signals_to_rank_0() -> Iterator[None]:
    """torchrun and service managers signal every rank, while rank 0 may still drain. Its end then ends this one."""
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in signal.SIGTERM, signal.SIGINT:
                restore.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        yield
