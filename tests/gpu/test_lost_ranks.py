"""A real NCCL rank dies or hangs. Rank 0 starts the workers, on its own GPU."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

from dsa_runtime import DsaError, Engine, SamplingParams
from tests import ranks

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

SMALL = "scheduler.max_requests=1", "spec=none"
NCCL = "tp=2 all_reduce=nccl"
FUSED = "tp=2 all_reduce=fused"
ENDLESS = SamplingParams(max_tokens=8000, ignore_eos=True)
COMMAND = """
import sys, pytest
from dsa_runtime.cli import main
from tests.ranks import start_workers_on_one_gpu
start_workers_on_one_gpu(pytest.MonkeyPatch())
sys.exit(main(sys.argv[1:]))
"""


def free_bytes():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def lose_a_rank(layout, ending, error):
    with Engine.from_overrides([*SMALL, *ranks.overrides_of(layout)]) as engine:
        [worker] = engine._core.executor.workers.processes.values()
        generation = engine.submit("import os\n", ENDLESS)
        engine.submit("import sys\n", ENDLESS)  # for a second data-parallel group, if there is one
        next(iter(generation))
        if ending == signal.SIGSTOP:
            engine._core.executor.workers.timeout = 2
        threading.Timer(0.5, worker.send_signal, [ending]).start()
        with pytest.raises(DsaError, match=error):
            generation.result()
    assert not ranks.alive(worker.pid)


def test_a_lost_rank_is_named_and_its_memory_and_ours_come_back(monkeypatch):
    ranks.start_workers_on_one_gpu(monkeypatch)
    killed = signal.SIGKILL, "Rank 1 died of signal 9"
    lose_a_rank(FUSED, *killed)  # what the process keeps for good, such as loaded kernels, is taken here
    before = free_bytes()
    lose_a_rank(NCCL, *killed)
    lose_a_rank(FUSED, *killed)
    lose_a_rank(NCCL, signal.SIGSTOP, "some rank is stuck")
    print(f"{(before - free_bytes()) / 2**20} MiB stayed")
    assert before - free_bytes() < 16 * 2**20


def test_a_killed_data_parallel_rank_is_named(monkeypatch):
    ranks.start_workers_on_one_gpu(monkeypatch)
    lose_a_rank("dp=2", signal.SIGKILL, "Rank 1 died of signal 9")


@pytest.mark.parametrize(
    ("layout", "moment", "overrides"),
    [
        (NCCL, "capacity", ["scheduler.max_requests=64"]),
        (NCCL, "streams", ["graphs.enabled=true"]),
        (NCCL, "graphs", ["graphs.enabled=false"]),
        (FUSED, "streams", []),
    ],
    ids=["while it captures", "in a graph", "uncaptured", "in a fused all-reduce"],
)
def test_the_command_ends_in_the_named_error(layout, moment, overrides):
    """The worker is killed a few seconds after start-up has printed the line that begins with `moment`."""
    arguments = *SMALL, *ranks.overrides_of(layout), *overrides, "sampling.max_tokens=8000"
    command = sys.executable, "-c", COMMAND, "generate", *arguments, "sampling.ignore_eos=true", "--prompt", "import"
    environment, errors = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, ""
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            while not (line := run.stderr.readline()).startswith(moment):
                assert line, errors
                errors += line
            time.sleep(5 if moment == "graphs" else 2)
            [worker] = [child for child in ranks.children(run.pid) if b"tests.ranks" in ranks.command_line(child)]
            os.kill(worker, signal.SIGKILL)
            errors += run.communicate(timeout=60)[1]
        finally:
            run.kill()
    assert run.returncode == 2 and "error: Rank 1 died of signal 9" in errors, errors
    assert "terminate called" not in errors and "Traceback" not in errors, errors
    assert not ranks.alive(worker)
