"""How ranks find each other: rank 0 starts them on its host, or torchrun has started them all."""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import NamedTuple

import torch.distributed as dist

from dsa_runtime.errors import DsaError
from dsa_runtime.parallel.groups import LOOPBACK
from dsa_runtime.parallel.line import Line, encode


class Gathered(NamedTuple):
    store: dist.Store
    lines: dict[int, Line]  # by the rank at the other end
    processes: dict[int, subprocess.Popen[bytes]]  # that this one started


def launched_rank(processes: int, exclusive: bool = False) -> int | None:
    """This process's rank, if torchrun started it as one of an engine's.

    A program may give each of its processes an engine of one rank. An `exclusive` one, like the command, may not.
    """
    size = int(os.environ.get("WORLD_SIZE", 1)) if {"RANK", "MASTER_ADDR"} <= os.environ.keys() else 1
    if size == 1 or (processes == 1 and not (exclusive and dist.is_torchelastic_launched())):
        return None
    if size != processes:
        raise DsaError(f"torchrun started {size} processes, but parallel.tp x parallel.cp is {processes}. Match them.")
    return int(os.environ["RANK"])


def loopback_store(timeout: timedelta = timedelta(minutes=5)) -> dist.TCPStore:
    """A new store on a free port. Left to itself, it would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, None, True, timeout, master_listen_fd=listener.detach())


def start_workers(module: str, devices: list[int], timeout: timedelta) -> Gathered:
    """One for each device after the first. The module's `main` gets a rank, the store's port, its line and a device."""
    store = loopback_store(timeout)
    gathered, environment = Gathered(store, {}, {}), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as undo:
        for rank, device in list(enumerate(devices))[1:]:
            ours, theirs = socket.socketpair()
            gathered.lines[rank] = Line(ours)
            command = [
                sys.executable,
                "-P",
                "-c",
                f"from {module} import main; main()",
                *map(str, (rank, store.port, theirs.fileno(), device)),
            ]
            with theirs:  # in a session of its own, so that Ctrl-C reaches rank 0 alone
                gathered.processes[rank] = process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=2, env=environment, pass_fds=[theirs.fileno()],
                    start_new_session=True,
                )  # fmt: skip
            undo.callback(process.wait)
            undo.callback(process.kill)
        undo.pop_all()
    return gathered


def _launched_store(timeout: timedelta) -> dist.Store:
    """It may outlive an engine, and the processes too, so each engine takes keys of its own."""
    store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(f"dsa_runtime {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    return dist.PrefixStore(str(store.add(f"engines of {rank}", 1)), store)


def gather_launched(ranks: int, timeout: timedelta) -> Gathered:
    """Rank 0 listens on the address from which it reaches the store."""
    store, lines, secret = _launched_store(timeout), dict[int, Line](), secrets.token_hex()
    with socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))) as probe:
        family, host = probe.family, probe.getsockname()[0]
    one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
    # A host's own name often leads to its loopback, from where the others could not be heard.
    everywhere = not one_host and host.startswith(("127.", "::1"))
    with socket.create_server(("" if everywhere else host, 0), family=family, dualstack_ipv6=False) as listener:
        store.set("rank 0", f"{os.environ['MASTER_ADDR'] if everywhere else host} {listener.getsockname()[1]} {secret}")
        deadline = time.monotonic() + timeout.total_seconds()
        while missing := [rank for rank in range(1, ranks) if rank not in lines]:
            if (left := deadline - time.monotonic()) <= 0:
                raise DsaError(f"Rank {missing[0]} did not join within parallel.timeout_s. See its own output.")
            listener.settimeout(left)
            with suppress(TimeoutError):
                connection, _ = listener.accept()
                connection.settimeout(5)
                greeting = (line := Line(connection)).receive()
                connection.settimeout(None)
                if isinstance(greeting, dict) and greeting.get("secret") == secret:
                    lines[greeting["rank"]] = line
                else:
                    line.close()
    return Gathered(store, lines, {})


def join_launched(rank: int, timeout: timedelta) -> tuple[dist.Store, Line]:
    try:
        host, port, secret = (store := _launched_store(timeout)).get("rank 0").decode().split()
        line = Line(socket.create_connection((host, int(port))))
    except (OSError, dist.DistError) as error:
        raise DsaError(f"Rank {rank} could not reach rank 0: {str(error).splitlines()[0]}") from error
    line.send(encode(rank=rank, secret=secret))
    return store, line
