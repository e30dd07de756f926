"""Ranks as torchrun would start them, on loopback. On a GPU they share the card, and talk through real NCCL."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dsa_runtime.engine import worker
from dsa_runtime.parallel.rendezvous import loopback_store
from dsa_runtime.runner.machine import Machine

NCCL_ON_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
SHARING_ONE_GPU = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}  # lets the fused all-reduce run
COMMAND = sys.executable, "-m", "dsa_runtime"
FOLLOWER = """
import contextlib, os
from dsa_runtime import Engine
while True:
    with contextlib.suppress(SystemExit):
        Engine({"parallel": {"tp": int(os.environ["WORLD_SIZE"])}})
"""


def count_ranks(layout):
    """Of a layout such as "tp=2 cp=2 layer_split=true"."""
    sizes = dict(word.split("=") for word in layout.split())
    return int(sizes.get("dp", 1)) * int(sizes.get("tp", 1)) * int(sizes.get("cp", 1))


def overrides_of(layout):
    return [f"parallel.{word}" for word in layout.split()]


def variables_of(rank, ranks, store):
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    return NCCL_ON_LOOPBACK | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "RANK": str(rank),
        "LOCAL_RANK": "0",
        "NCCL_HOSTID": f"rank {rank}",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


@contextmanager
def launch(command, ranks, first=0, **variables):
    """Yields the store and the processes, from rank `first` on. Rank 0's output is piped."""
    store, processes = loopback_store(), []
    with ExitStack() as stack:
        for rank in range(first, ranks):
            environment = os.environ | variables_of(rank, ranks, store) | variables
            pipe = subprocess.PIPE if rank == 0 else None
            processes.append(subprocess.Popen(command, env=environment, stdout=pipe, stderr=pipe, text=True))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        yield store, processes


def run(command, ranks, **variables):
    """Rank 0's output and errors, once all ranks have succeeded."""
    with launch(command, ranks, **variables) as (_, processes):
        output, errors = processes[0].communicate()
        assert [process.wait(60) for process in processes] == [0] * ranks, errors[-4000:]
    return output, errors


def wait_until_serving(errors):
    """A server's URL, and what it has printed so far."""
    log = ""
    while not (found := re.search(r"serving +(\S+)", log)):
        line = errors.readline()
        assert line, log
        log += line
    return found[1], log


class Followers(ExitStack):
    """Ranks other than 0, which stay for one engine after another. That saves their imports."""

    def __init__(self, **variables):
        super().__init__()
        self.variables, self.launched = variables, {}

    def lead(self, layout, monkeypatch):
        """Make this process rank 0 of the next engine, and return the layout's overrides."""
        ranks = count_ranks(layout)
        if ranks not in self.launched or not all(map(_stays, self.launched[ranks][1])):
            command = sys.executable, "-c", FOLLOWER
            self.launched[ranks] = self.enter_context(launch(command, ranks, first=1, **self.variables))
        for name, value in (variables_of(0, ranks, self.launched[ranks][0]) | self.variables).items():
            monkeypatch.setenv(name, value)
        return [*overrides_of(layout), "parallel.timeout_s=120"]


def _stays(follower):
    """One whose last engine has failed takes a moment to leave."""
    with suppress(subprocess.TimeoutExpired):
        follower.wait(1)
    return follower.returncode is None


def start_workers_on_one_gpu(monkeypatch):
    monkeypatch.setattr("dsa_runtime.engine.multiproc_executor.WORKER", __name__)
    monkeypatch.setattr(Machine, "for_each_of", lambda self, processes: self)
    for name, value in (NCCL_ON_LOOPBACK | SHARING_ONE_GPU).items():
        monkeypatch.setenv(name, value)


def main():
    """That of a worker which rank 0 starts on its own GPU."""
    os.environ["NCCL_HOSTID"] = f"rank {sys.argv[1]}"
    worker.main()


def _status(pid):
    """A process's state and its parent. One that is gone counts as a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", None


def alive(pid):
    return _status(pid)[0] != "Z"


def command_line(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes()


def children(pid):
    return [int(path.name) for path in Path("/proc").glob("[0-9]*") if _status(path.name)[1] == str(pid)]
