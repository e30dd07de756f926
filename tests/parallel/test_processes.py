"""Starting and ending ranks."""

import gc
import json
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

from dsa_runtime import DsaError, Engine, SamplingParams
from tests.checkpoints import random_prompts
from tests.ranks import alive, children

ENDLESS = SamplingParams(max_tokens=900, ignore_eos=True)
TWO = "device=cpu", "parallel.tp=2"


def test_a_killed_rank_is_named_and_all_end(checkpoint):
    with checkpoint("sharded").engine(*TWO, "parallel.cp=2") as engine:
        workers = engine._ranks.crew.processes
        first, second = (engine.submit(prompt, ENDLESS) for prompt in random_prompts(5, 9))
        next(iter(first))
        threading.Timer(0.1, workers[3].kill).start()  # rank 0 shares no group with it
        for call in (first.result, second.result, lambda: engine.generate([[1]])):
            with pytest.raises(DsaError, match=r"Rank 3 died of signal 9"):
                call()
        assert not any(alive(worker.pid) for worker in workers.values())


def test_a_stuck_rank_gives_an_error_and_a_slow_abort_holds_nothing_up(checkpoint):
    """NCCL's abort returns only once the graphs have been freed."""
    with checkpoint("sharded").engine(*TWO) as engine:
        group, freed, [worker] = engine._ranks.groups.tensor, threading.Event(), engine._ranks.crew.processes.values()
        backend = group.backend
        backend.set_timeout(timedelta(seconds=1.5))
        group.backend = SimpleNamespace(allreduce=backend.allreduce, abort=freed.wait)
        worker.send_signal(signal.SIGSTOP)
        with pytest.raises(DsaError, match="some rank is stuck"):
            engine.generate([[1]])
    freed.set()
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
    [worker] = engine._ranks.crew.processes.values()
    next(iter(engine.submit([1, 2], ENDLESS)))
    del engine
    gc.collect()
    assert worker.returncode == 0


def test_a_workers_own_error_reaches_the_caller(checkpoint, monkeypatch):
    monkeypatch.setattr("dsa_runtime.engine.ranks.asdict", lambda _: {"device": "cpu", "model": {"path": "/gone"}})
    with pytest.raises(DsaError, match=r"Rank 1: model\.path '/gone' is not a folder"):
        checkpoint("sharded").engine(*TWO)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(checkpoint, ending):
    arguments = f"model.path={checkpoint('sharded').folder}", *TWO, "sampling.max_tokens=990", "--input", "-"
    command, pipes = [sys.executable, "-m", "dsa_runtime", "generate", *arguments], [subprocess.PIPE] * 3
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a script's background jobs inherit an ignored one
    with subprocess.Popen(command, 0, None, *pipes, start_new_session=True, preexec_fn=heed) as process:
        process.stdin.write(b'{"token_ids": [1]}\n')
        process.stdin.close()
        assert process.stdout.read(1)
        [worker] = children(process.pid)
        os.killpg(process.pid, ending)
        errors = process.stderr.read().decode()  # until the worker has let go of it too
    while alive(worker):
        time.sleep(0.01)
    assert "Traceback" not in errors
    assert process.returncode == 130 if ending == signal.SIGINT else "Rank 0 died" in errors


def test_under_torchrun_rank_0_alone_prints():
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"
    torchrun += "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    arguments = "generate", *TWO, "sampling.max_tokens=8", "--prompt", "import os\n", "--json"
    run = subprocess.run([*torchrun, "-m", "dsa_runtime", *arguments], capture_output=True, text=True)
    assert run.returncode == 0 and run.stderr.count("capacity ") == 1, run.stderr
    with Engine({"device": "cpu"}) as engine:
        assert json.loads(run.stdout)["text"] == engine.generate(["import os\n"], SamplingParams(max_tokens=8))[0].text


def test_torchrun_must_start_as_many_as_the_layout_has(monkeypatch, run_command):
    for key, value in {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(key, value)
    with pytest.raises(DsaError, match=r"torchrun started 4 processes, but .* is 2"):
        Engine.from_overrides(TWO)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    assert "torchrun started 4 processes" in run_command("generate", "--prompt", "import")[2]


def test_one_rank_alone_says_so_wherever_it_prints(run_command, tmp_path):
    alone = *TWO, "parallel.cp=2", "parallel.layer_split=true", "parallel.alone=true", "model.weights=random"
    label = "rank 0 of 4 alone, collectives skipped"
    code, out, err = run_command("generate", *alone, "sampling.max_tokens=4", "--prompt", "import os", "--json")
    assert code == 0 and label in out and err.count(label) == 2
    code, out, _ = run_command("profile", *alone, "profile.context=99", "profile.steps=1", "--out", tmp_path / "out")
    assert code == 0 and all(label in text for text in (out, *map(Path.read_text, (tmp_path / "out").iterdir())))
