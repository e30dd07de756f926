"""What every rank does between its `Setup` and the sizing of its pools: meet the others, and choose the all-reduce."""

import torch
import torch.distributed as dist

from dsa_runtime.engine.setup import Setup
from dsa_runtime.parallel.all_reduce_choice import AllReduceChooser, Choice
from dsa_runtime.parallel.groups import Groups


def connect(setup: Setup, groups: Groups, store: dist.Store) -> Choice | None:
    """All ranks call it together. Afterwards the communicators hold their memory.

    Only the GPUs of a tensor group have an all-reduce to choose.
    """
    settings, device, width = setup.settings, setup.execution.device, setup.source.shapes.hidden
    if device.type != "cuda":
        groups.join(store, setup.layout, device, settings.parallel.timeout_s)
        return None

    with torch.cuda.device(device):
        groups.join(store, setup.layout, device, settings.parallel.timeout_s)
        rows = max(min(settings.scheduler.chunk_tokens, setup.capacity.tokens), settings.scheduler.max_requests)
        message = torch.zeros(rows, width, dtype=setup.execution.dtype, device=device)
        for group in groups:
            group.warm_up(message, ordered=settings.deterministic)
        return None if groups.tensor is None else _choose_all_reduce(setup, groups)


def _choose_all_reduce(setup: Setup, groups: Groups) -> Choice:
    parallel, execution = setup.settings.parallel, setup.execution
    if parallel.all_reduce == "nccl":
        return Choice("NCCL (parallel.all_reduce=nccl)", "not tried")
    if execution.fused_all_reduce_obstacle is not None:
        return Choice(f"NCCL ({execution.fused_all_reduce_obstacle})", "not tried")
    chooser = AllReduceChooser(groups, setup.layout.tensor_ranks, setup.source.shapes.hidden, execution.device)
    return chooser.choose(parallel.all_reduce == "fused", execution.variant.invariant, parallel.timeout_s)
