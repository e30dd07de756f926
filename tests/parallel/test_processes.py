"""Starting and ending ranks."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from dsa_runtime import DsaError, SamplingParams
from dsa_runtime.engine.workers import Workers
from dsa_runtime.runner.config import RunnerConfig
from dsa_runtime.scheduler.output import Sample
from tests.checkpoints import random_prompts
from tests.marks import slow
from tests.ranks import alive, children, command_line

ENDLESS = SamplingParams(max_tokens=900, ignore_eos=True)
TWO = "device=cpu", "parallel.tp=2"


def test_a_killed_rank_is_named_and_all_end(checkpoint):
    with checkpoint("sharded").engine(*TWO, "parallel.cp=2") as engine:
        workers = engine._core.executor.workers.processes
        first, second = (engine.submit(prompt, ENDLESS) for prompt in random_prompts(5, 9))
        next(iter(first))
        threading.Timer(0.1, workers[3].kill).start()  # rank 0 shares no group with it
        for call in (first.result, second.result, lambda: engine.generate([[1]])):
            with pytest.raises(DsaError, match=r"Rank 3 died of signal 9"):
                call()
        assert not any(alive(worker.pid) for worker in workers.values())


def test_a_stuck_rank_gives_an_error_and_a_slow_abort_holds_nothing_up(checkpoint, monkeypatch):
    """NCCL's abort returns only once the graphs have been freed."""
    with checkpoint("sharded").engine(*TWO) as engine:
        group, freed, [worker] = (
            engine._core.executor.groups.tensor,
            threading.Event(),
            engine._core.executor.workers.processes.values(),
        )
        backend = group.backend
        backend.set_timeout(timedelta(seconds=1.5))
        group.backend = SimpleNamespace(allreduce=backend.allreduce, abort=freed.wait)
        worker.send_signal(signal.SIGSTOP)
        with pytest.raises(DsaError, match="some rank is stuck"):
            engine.generate([[1]])
        monkeypatch.setattr(engine._core.runner, "_pool", SimpleNamespace(release=freed.set))
    assert freed.is_set()
    assert not alive(worker.pid)


def test_a_worker_does_not_wait_for_the_store_of_a_dead_rank_0():
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.create_server(("127.0.0.1", 0)) as silent:
        ours.close()
        arguments = map(str, (1, silent.getsockname()[1], theirs.fileno(), 0))
        command = sys.executable, "-c", "from dsa_runtime.engine.worker import main; main()", *arguments
        run = subprocess.run(command, pass_fds=[theirs.fileno()], capture_output=True, text=True, timeout=100)
    assert "Rank 0 died" in run.stderr


def test_an_engine_that_is_dropped_lets_its_workers_leave_by_themselves(checkpoint):
    engine = checkpoint("sharded").engine(*TWO)
    [worker] = engine._core.executor.workers.processes.values()
    next(iter(engine.submit([1, 2], ENDLESS)))
    del engine
    gc.collect()
    assert worker.returncode == 0


def test_no_thread_outlives_the_engine(checkpoint, monkeypatch):
    """One that left torch's C++ while the interpreter exits would end the process in std::terminate."""
    before, watch_progress = set(threading.enumerate()), Workers._watch_progress

    def _watch_and_linger(workers):
        watch_progress(workers)
        time.sleep(1)

    monkeypatch.setattr(Workers, "_watch_progress", _watch_and_linger)
    with checkpoint("sharded").engine(*TWO) as engine:
        engine.generate([[1]], SamplingParams(max_tokens=1))
        started = {thread for thread in set(threading.enumerate()) - before if "_watch" in thread.name}
    assert started and not any(thread.is_alive() for thread in started)


def test_every_rank_can_return_a_steps_output(checkpoint):
    with checkpoint("sharded").engine(*TWO) as engine:
        [output] = engine.generate([[1, 2, 3]], SamplingParams(max_tokens=2, temperature=1, logprobs=True))
        [last_step] = engine._core.executor.worker_outputs()
    assert last_step.decoded == [[Sample(output.token_ids[1], output.logprobs[1])]]


def test_a_rank_that_dies_during_a_download_is_named_at_once(checkpoint, monkeypatch):
    downloaded = threading.Event()

    def download(config):
        for worker in children(os.getpid()):
            if b"engine.worker" in command_line(worker):
                os.kill(worker, signal.SIGKILL)
        downloaded.wait(300)

    monkeypatch.setattr("dsa_runtime.engine.multiproc_executor.download_weights", download)
    with pytest.raises(DsaError, match="Rank 1 died of signal 9"):
        checkpoint("sharded").engine(*TWO)
    downloaded.set()


def test_a_workers_own_error_reaches_the_caller(checkpoint, monkeypatch):
    monkeypatch.setattr(RunnerConfig, "settings_for_workers", lambda _: {"device": "cpu", "model": {"path": "/gone"}})
    with pytest.raises(DsaError, match=r"Rank 1: model\.path '/gone' is not a folder"):
        checkpoint("sharded").engine(*TWO)


@pytest.mark.parametrize(
    ("rank", "ending", "status", "words"),
    [
        (0, signal.SIGINT, 130, ""),
        slow(0, signal.SIGKILL, -9, "Rank 0 died"),
        (1, signal.SIGKILL, 2, "Rank 1 died of signal 9"),
    ],
    ids=["interrupted", "killed", "worker killed"],
)
def test_no_process_outlives_the_command(checkpoint, rank, ending, status, words):
    arguments = f"model.path={checkpoint('sharded').folder}", *TWO, "sampling.max_tokens=990", "--input", "-"
    command, pipes = [sys.executable, "-m", "dsa_runtime", "generate", *arguments], [subprocess.PIPE] * 3
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a script's background jobs inherit an ignored one
    with subprocess.Popen(command, 0, None, *pipes, start_new_session=True, preexec_fn=heed) as process:
        process.stdin.write(b'{"token_ids": [1]}\n')
        process.stdin.close()
        assert process.stdout.read(1)
        [worker] = children(process.pid)
        os.killpg(worker if rank else process.pid, ending)
        errors = process.stderr.read().decode()  # until the worker has let go of it too
    while alive(worker):
        time.sleep(0.01)
    assert "Traceback" not in errors and "terminate called" not in errors, errors
    assert process.returncode == status and words in errors


def test_one_rank_alone_says_so_wherever_it_prints(run_command, tmp_path):
    alone = *TWO, "parallel.cp=2", "parallel.layer_split=true", "parallel.alone=true", "model.weights=random"
    label = "rank 0 of 4 alone, collectives skipped"
    code, out, err = run_command("generate", *alone, "sampling.max_tokens=4", "--prompt", "import os", "--json")
    assert code == 0 and label in out and err.count(label) == 2
    code, out, _ = run_command("profile", *alone, "profile.context=99", "profile.steps=1", "--out", tmp_path / "out")
    assert code == 0 and all(label in text for text in (out, *map(Path.read_text, (tmp_path / "out").iterdir())))
