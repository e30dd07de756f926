"""NCCL's communicators, set up so that a graph which holds their kernels stays on its own streams.

By default NCCL lets captured and uncaptured calls mix. To that end it adds event nodes around each captured call, and
the driver then replays the graph on dozens of streams. With graph mixing off, NCCL forbids an uncaptured call while a
graph of the same communicator is running, so each `Group` has a second communicator for its graphs.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from dsa_runtime.environment import temporary_variables

GRAPH_MIXING = "NCCL_GRAPH_MIXING_SUPPORT"
STREAM_SETTINGS = GRAPH_MIXING, "NCCL_LAUNCH_ORDER_IMPLICIT"  # those that change the shape of a captured graph


def why_settings_are_the_users() -> str | None:
    """Why NCCL's settings, which hold for the whole process, must be left alone, if there is a reason."""
    for name in STREAM_SETTINGS:
        if name in os.environ:
            return f"{name} is set"
    for path in Path(os.environ.get("NCCL_CONF_FILE") or "~/.nccl.conf").expanduser(), Path("/etc/nccl.conf"):
        text = path.read_text(errors="replace") if os.access(path, os.R_OK) else ""
        if found := re.search(rf"^({'|'.join(STREAM_SETTINGS)})=", text, re.MULTILINE):
            return f"{path} sets {found[1]}"
    if any("nccl" in dist.get_backend_config(group) for group in dist.distributed_c10d._world.pg_map):
        return "this process has NCCL groups of its own"
    return None


def excess_streams_warning(bound: int, why_left_alone: str | None) -> str:
    """For a round above the bound, which starts only where some rank left NCCL's settings alone."""
    reason = why_left_alone or "another rank has its own"
    return (
        f"That is more than graphs.max_streams={bound}. NCCL's settings were left as they are, since {reason}. "
        f"Start the process with {GRAPH_MIXING}=0 if its other uses of NCCL allow that."
    )


@contextmanager
def connecting() -> Iterator[str | None]:
    """Hold this around the making of communicators. It yields the answer of `why_settings_are_the_users`."""
    # torch reads this for each new group, which then gets no watchdog. On a lost rank that would end the process in
    # std::terminate, while the engine names the rank. Nothing does block, since no call of ours is waited for.
    variables = {"TORCH_NCCL_BLOCKING_WAIT": "1"}
    why_left_alone = why_settings_are_the_users()
    if why_left_alone is None:
        variables[GRAPH_MIXING] = "0"
    with temporary_variables(variables):
        yield why_left_alone


def new_communicator(store: dist.Store, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """A communicator, once all ranks have joined it."""
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    backend = dist.ProcessGroupNCCL(store, rank, size, options)
    backend.eager_connect_single_device(device)
    return backend
