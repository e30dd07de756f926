"""Settles `parallel.all_reduce` at start-up. All ranks reach the same choice, and can say why."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeVar

import torch

from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.hopper.all_reduce import EMPTY, MAX_ROWS, AllReduceKernel, inbox_words
from dsa_runtime.parallel import symmetric
from dsa_runtime.parallel.fused import FusedAllReduce
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.parallel.trial import ROWS, Trial

Result = TypeVar("Result")

TRIAL_TIMEOUT_SECONDS = 30  # the ranks are in step, so a longer wait means that their writes do not arrive


class WrongSum(DsaError):
    """The fused all-reduce was asked for, and has failed its check."""


class Choice(NamedTuple):
    description: str  # which all-reduce runs, and why
    results: Literal["right", "wrong", "not tried"]  # those of the fused one


class _Unavailable(Exception):
    """Why the ranks cannot share memory. All of them raise it together."""


class AllReduceChooser:
    """One rank's part in the choice. It leaves the fused all-reduce in `groups.fused` if that is to run."""

    def __init__(self, groups: Groups, tensor_ranks: Sequence[int], width: int, device: torch.device) -> None:
        assert groups.world is not None and groups.host is not None and groups.tensor is not None
        self.groups = groups
        self.world = groups.world
        self.host = groups.host
        self.tensor = groups.tensor
        self.peers = groups.world.subgroup("fused all-reduce", tensor_ranks)
        self.width = width
        self.device = device

    def choose(self, required: bool, invariant: bool, timeout_s: float) -> Choice:
        """If the fused all-reduce is `required`, it runs whatever its speed, or the start is refused."""
        try:
            self.groups.fused = fused = self._open()
        except _Unavailable as reason:
            if required:
                raise DsaError(cannot_fuse(str(reason))) from None
            return Choice(f"NCCL ({reason})", "not tried")

        trial = Trial(fused, self.tensor, self.device)
        fault = self.world.first_complaint(trial.find_fault())
        if not fault and not required:
            fused_times = self._slowest(trial.time_fused())
            fault = self.world.first_complaint(trial.find_lost_data())
        if fault:
            self.groups.fused = None
            if required:
                raise WrongSum(cannot_fuse(fault))
            return Choice(f"NCCL (the fused all-reduce failed its check: {fault})", "wrong")

        fused.kernel.timeout_s = timeout_s
        if required:
            return Choice(f"fused up to {MAX_ROWS} rows, then NCCL (parallel.all_reduce=fused)", "right")
        nccl_times = self._slowest(trial.time_nccl(invariant))
        fused.max_rows = rows_to_fuse(fused_times, nccl_times)
        times = f"a row takes {fused_times[0]:,.1f} µs fused, and {nccl_times[0]:,.1f} with NCCL"
        if not fused.max_rows:
            self.groups.fused = None
            return Choice(f"NCCL ({times})", "right")
        return Choice(f"fused up to {fused.max_rows} rows, then NCCL ({times})", "right")

    def _open(self) -> FusedAllReduce:
        # torch's rendezvous would wait for a rank that has dropped out, so all agree after each step.
        gpus = self.peers.all_gather(self.device.index)
        if reason := self.world.first_complaint(self._obstacle(gpus)):
            raise _Unavailable(reason)
        words = inbox_words(self.peers.size, self.width)
        inbox = self._on_all_ranks(lambda: symmetric.allocate(words, EMPTY, self.device))
        inboxes = self._on_all_ranks(lambda: symmetric.rendezvous(inbox, self.peers))
        kernel = AllReduceKernel(self.peers.rank, inboxes.addresses, self.width, self.device, TRIAL_TIMEOUT_SECONDS)
        return FusedAllReduce(kernel, inboxes)

    def _obstacle(self, gpus: list[int]) -> str | None:
        if not set(self.peers.members) <= set(self.host.members):
            return "a tensor group spans several hosts"
        for gpu in sorted(set(gpus) - {self.device.index}):
            if gpu >= torch.cuda.device_count() or not torch.cuda.can_device_access_peer(self.device.index, gpu):
                return f"GPU {self.device.index} cannot reach the memory of GPU {gpu}"
        return None

    def _on_all_ranks(self, step: Callable[[], Result]) -> Result:
        complaint = None
        try:
            result = step()
        except RuntimeError as error:
            complaint = f"torch could not share the GPUs' memory: {str(error).splitlines()[0].rstrip('.')}"
        if complaints := list(filter(None, self.world.all_gather(complaint))):
            raise _Unavailable(min(complaints, key=lambda text: symmetric.PEER_IS_LATE in text))  # the cause, if known
        return result

    def _slowest(self, times: list[float]) -> list[float]:
        return [max(by_rank) for by_rank in zip(*self.world.all_gather(times), strict=True)]


def rows_to_fuse(fused_times: Sequence[float], nccl_times: Sequence[float]) -> int:
    """The largest of the trial's messages up to which the fused all-reduce was never slower, or 0."""
    most = 0
    for rows, fused, nccl in zip(ROWS, fused_times, nccl_times, strict=True):
        if fused > nccl:
            break
        most = rows
    return most


def cannot_fuse(reason: str) -> str:
    return f"parallel.all_reduce=fused cannot run: {reason}. Use parallel.all_reduce=auto."
