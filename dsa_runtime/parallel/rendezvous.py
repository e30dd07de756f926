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

import msgspec
import torch.distributed as dist

from dsa_runtime.errors import DsaError
from dsa_runtime.parallel.channel import Channel
from dsa_runtime.parallel.groups import LOOPBACK

GREETING_BYTES = 1024
GREETING_SECONDS = 5


class Gathered(NamedTuple):
    """What rank 0 has once all ranks are there."""

    store: dist.Store
    channels: dict[int, Channel]  # by the rank at the other end
    processes: dict[int, subprocess.Popen[bytes]]  # those that this one started


class _Greeting(msgspec.Struct):
    """A rank's first message under torchrun. The secret comes from the store, so a stray connection lacks it."""

    rank: int
    secret: str


def launched_rank(processes: int, exclusive: bool = False) -> int | None:
    """This process's rank, if torchrun started it as one of an engine's.

    A program may give each of its processes an engine of one rank. An `exclusive` one, like the command, may not.
    """
    is_launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
    size = int(os.environ.get("WORLD_SIZE", 1)) if is_launched else 1
    if size == 1:
        return None
    if processes == 1 and not (exclusive and dist.is_torchelastic_launched()):
        return None
    if size != processes:
        raise DsaError(f"torchrun started {size} processes, but parallel.dp x tp x cp is {processes}. Match them.")
    return int(os.environ["RANK"])


def loopback_store(timeout: timedelta = timedelta(minutes=5)) -> dist.TCPStore:
    """A new store on a free port. Left to itself, it would listen on every interface."""
    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(LOOPBACK, port, None, True, timeout, master_listen_fd=listener.detach())


def start_workers(module: str, gpus: list[int], timeout: timedelta) -> Gathered:
    """Start a process for each GPU after the first. The module's `main` gets its rank, a port, a socket and its GPU."""
    store = loopback_store(timeout)
    gathered = Gathered(store, {}, {})
    with ExitStack() as undo:
        for rank in range(1, len(gpus)):
            ours, theirs = socket.socketpair()
            gathered.channels[rank] = Channel(ours)
            arguments = map(str, (rank, store.port, theirs.fileno(), gpus[rank]))
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {module} import main; main()", *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                    env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # so that Ctrl-C reaches rank 0 alone
                )
            gathered.processes[rank] = process
            undo.callback(process.wait)
            undo.callback(process.kill)
        undo.pop_all()
    return gathered


def gather_launched(ranks: int, timeout: timedelta) -> Gathered:
    """Wait for the ranks that torchrun has started. Rank 0 listens on the address from which it reaches the store."""
    store = _launched_store(timeout)
    secret = secrets.token_hex()
    master = os.environ["MASTER_ADDR"]
    with socket.create_connection((master, int(os.environ["MASTER_PORT"]))) as probe:
        family = probe.family
        listen_on = announced = probe.getsockname()[0]
    is_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
    if not is_one_host and listen_on.startswith(("127.", "::1")):
        # A host's own name often leads to its loopback, from where the others could not be heard.
        listen_on = ""
        announced = master

    channels: dict[int, Channel] = {}
    deadline = time.monotonic() + timeout.total_seconds()
    with socket.create_server((listen_on, 0), family=family, dualstack_ipv6=False) as listener:
        store.set("rank 0", f"{announced} {listener.getsockname()[1]} {secret}")
        while missing := [rank for rank in range(1, ranks) if rank not in channels]:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                raise DsaError(f"Rank {missing[0]} did not join within parallel.timeout_s. See its own output.")
            listener.settimeout(seconds_left)
            with suppress(TimeoutError):
                channels |= _accept(listener, secret)
    return Gathered(store, channels, {})


def join_launched(rank: int, timeout: timedelta) -> tuple[dist.Store, Channel]:
    """The other side of `gather_launched`."""
    try:
        store = _launched_store(timeout)
        host, port, secret = store.get("rank 0").decode().split()
        channel = Channel(socket.create_connection((host, int(port))))
    except (OSError, dist.DistError) as error:
        raise DsaError(f"Rank {rank} could not reach rank 0: {str(error).splitlines()[0]}") from error
    channel.send(msgspec.msgpack.encode(_Greeting(rank, secret)))
    return store, channel


def _launched_store(timeout: timedelta) -> dist.Store:
    """torchrun's store. It may outlive an engine, and the processes too, so each engine takes keys of its own."""
    store, rank, _ = next(dist.rendezvous("env://", timeout=timeout))
    store = dist.PrefixStore(f"dsa_runtime {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    return dist.PrefixStore(str(store.add(f"engines of {rank}", 1)), store)


def _accept(listener: socket.socket, secret: str) -> dict[int, Channel]:
    """The next connection by its rank, or nothing if it is not one of ours."""
    connection, _ = listener.accept()
    channel = Channel(connection)
    connection.settimeout(GREETING_SECONDS)
    message = channel.receive(GREETING_BYTES) or b""
    connection.settimeout(None)
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        greeting = msgspec.msgpack.decode(message, type=_Greeting)
        if greeting.secret == secret:
            return {greeting.rank: channel}
    channel.close()
    return {}
