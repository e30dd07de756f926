"""Reads another server's host memory with NIXL, and lets others read this one's."""

import asyncio
import ipaddress
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from torch import Tensor

from dsa_runtime.config.settings import ServeSettings
from dsa_runtime.environment import temporary_variables
from dsa_runtime.errors import DsaError

LOOPBACK_ONLY = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
POLL_SECONDS = 0.002  # between two looks at a transfer
IDLE_MICROSECONDS = 100_000  # that NIXL's thread sleeps unless the network wakes it

Result = TypeVar("Result")


class TransferBroken(Exception):
    """A transfer has ended before all of its bytes came."""


class Read(NamedTuple):
    """One run of bytes."""

    remote_address: int
    local_address: int
    size: int


def import_nixl() -> ModuleType:
    try:
        import nixl
    except ImportError as error:
        raise DsaError(
            f"serve.role needs NIXL: {error}. Install the extra, as in: pip install '.[disaggregation]'"
        ) from error
    return nixl


def ucx_variables(settings: ServeSettings) -> dict[str, str]:
    """UCX listens on every interface by itself. A server that stays on loopback keeps it there, unless told not to."""
    hosts = [settings.host, *(urlsplit(peer).hostname or "" for peer in settings.prefill_peers)]
    if not all(map(_is_loopback, hosts)):
        return {}
    return {name: os.environ.get(name, value) for name, value in LOOPBACK_ONLY.items()}


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Transport:
    """One NIXL agent, over the host tier's memory.

    It uses NIXL's bindings, since the thread of its `nixl_agent` class cannot be kept from spinning on a core. Their
    errors have no common base class.
    """

    def __init__(self, name: str, memory: Tensor, settings: ServeSettings) -> None:
        self._nixl = nixl = import_nixl()
        self._memory = memory  # which must outlive the agent
        self._thread = ThreadPoolExecutor(1, "nixl")  # the agent is not safe for several
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = IDLE_MICROSECONDS
        try:
            with temporary_variables(ucx_variables(settings)):
                self._agent = nixl.nixlAgent(name, config)
                self._agent.createBackend("UCX", {})
            self._agent.registerMem(nixl.nixlRegDList(nixl.DRAM_SEG, [(memory.data_ptr(), memory.nbytes, 0, "")]), [])
        except Exception as error:
            raise DsaError(f"NIXL could not start: {error}. Check UCX_TLS and UCX_NET_DEVICES.") from error
        self.metadata: bytes = self._agent.getLocalMD()  # with which another agent can read this one's memory

    async def read(self, metadata: bytes, reads: Sequence[Read]) -> None:
        """Copy from the agent that `metadata` describes. NIXL cannot cancel a read, so this must not be cancelled.

        Once it returns or raises `TransferBroken`, nothing writes to the local addresses any more.
        """
        transfer = None
        try:
            peer = await self._call(self._agent.loadRemoteMD, metadata)  # it connects only if it is not connected
            transfer = await self._call(self._prepare, peer, reads)
            status = await self._call(self._agent.postXferReq, transfer, b"")
            while status == self._nixl.NIXL_IN_PROG:
                await asyncio.sleep(POLL_SECONDS)
                status = await self._call(self._agent.getXferStatus, transfer)
        except Exception as error:  # a transfer under way fails only with its connection, which NIXL then drops
            if transfer is not None:
                await self._call(self._agent.releaseXferReq, transfer)
            raise TransferBroken(str(error)) from error
        await self._call(self._agent.releaseXferReq, transfer)

    def close(self) -> None:
        self._thread.shutdown()
        del self._agent

    async def _call(self, function: Callable[..., Result], *arguments: object) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    def _prepare(self, peer: bytes, reads: Sequence[Read]) -> Any:
        nixl = self._nixl
        local = nixl.nixlXferDList(nixl.DRAM_SEG, [(read.local_address, read.size, 0) for read in reads])
        remote = nixl.nixlXferDList(nixl.DRAM_SEG, [(read.remote_address, read.size, 0) for read in reads])
        return self._agent.createXferReq(nixl.NIXL_READ, local, remote, peer, b"", [])
