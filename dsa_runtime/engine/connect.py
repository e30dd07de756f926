"""What every rank does before its caches are sized: it meets the others, and they choose the all-reduce."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from dsa_runtime.environment import temporary_variables
from dsa_runtime.parallel import nccl, symmetric
from dsa_runtime.parallel.all_reduce_choice import AllReduceChooser, Choice
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.runner.capacity import prefill_rows, wanted_capacity
from dsa_runtime.runner.config import RunnerConfig


@contextmanager
def connecting(config: RunnerConfig, groups: Groups) -> Iterator[None]:
    """Hold this around `connect`, on the caller's own thread: one that is left behind would not restore anything."""
    if config.execution.device.type != "cuda":
        yield
        return
    with nccl.connecting() as groups.nccl_left_alone, temporary_variables(symmetric.VARIABLES):
        yield


def connect(config: RunnerConfig, groups: Groups, store: dist.Store) -> Choice | None:
    """Join the groups, together with all other ranks. Afterwards the communicators hold their memory.

    Only the GPUs of a tensor group have an all-reduce to choose.
    """
    settings = config.settings
    device = config.execution.device
    if device.type != "cuda":
        groups.join(store, config.layout, device, settings.parallel.timeout_s)
        return None

    with torch.cuda.device(device):
        groups.join(store, config.layout, device, settings.parallel.timeout_s)
        rows = max(prefill_rows(config, wanted_capacity(config).pages), settings.scheduler.max_requests)
        message = torch.zeros(rows, config.shapes.hidden, dtype=config.execution.dtype, device=device)
        for group in groups:
            group.warm_up(message, ordered=settings.deterministic)
        return None if groups.tensor is None else _choose_all_reduce(config, groups)


def _choose_all_reduce(config: RunnerConfig, groups: Groups) -> Choice:
    parallel = config.settings.parallel
    execution = config.execution
    if parallel.all_reduce == "nccl":
        return Choice("NCCL (parallel.all_reduce=nccl)", "not tried")
    if execution.fused_all_reduce_obstacle is not None:
        return Choice(f"NCCL ({execution.fused_all_reduce_obstacle})", "not tried")
    chooser = AllReduceChooser(groups, config.layout.tensor_ranks, config.shapes.hidden, execution.device)
    return chooser.choose(parallel.all_reduce == "fused", execution.variant.invariant, parallel.timeout_s)
