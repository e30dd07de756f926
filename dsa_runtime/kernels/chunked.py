"""KDA's prefill, through fla-core's chunked kernels."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from dsa_runtime.kernels.compile_ahead import compile_queue

SAFE_FLOOR = -5  # down to here, 16 rows' decay stays within float32, and fla-core uses the tensor cores throughout
# fla-core would compile and time some hundred variants on first use, which takes minutes. Each of its kernels keeps the
# one that is nearest to these sizes instead.
SIZES = {
    "utils.cumsum": {"chunk_local_cumsum_vector_kernel": {"BS": 32, "num_warps": 4}},
    "kda.chunk_fwd_intra": {
        "chunk_kda_fwd_kernel_intra_token_parallel": {"BH": 4, "num_warps": 2},
        "chunk_kda_fwd_kernel_intra_sub_chunk": {"BK": 64, "num_stages": 2},
        "chunk_kda_fwd_kernel_inter_solve": {"BK": 32, "num_warps": 1, "num_stages": 2},
    },
    "kda.chunk_fwd_wy": {
        "chunk_kda_fwd_kernel_wy": {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 2},
        "chunk_kda_fwd_kernel_inter_solve_wy": {"BK": 64, "BV": 64, "num_warps": 4, "num_stages": 2},
    },
    "kda.chunk_fwd_h": {"chunk_kda_fwd_kernel_h_o": {"BV": 32, "num_warps": 4, "num_stages": 2}},
}


def _keep_nearest(kernel: Any, sizes: dict[str, int]) -> None:
    """Leave an autotuned kernel only the configuration that agrees with the most of `sizes`."""
    while not hasattr(kernel, "configs"):
        kernel = kernel.fn
    kernel.configs = [max(kernel.configs, key=lambda config: len(config.all_kwargs().items() & sizes.items()))]


@cache
def chunk_kda() -> Callable[..., tuple[Tensor, Tensor]]:
    """fla-core's chunked KDA. It is imported on first use, since that takes seconds and opens the GPU."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it would prefer another release of Triton
        for module, kernels in SIZES.items():
            for name, sizes in kernels.items():
                _keep_nearest(getattr(import_module(f"fla.ops.{module}"), name), sizes)
    return import_module("fla.ops.kda").chunk_kda


@torch.no_grad()
def chunked_readings(
    vectors: Tensor,
    log_decay: Tensor,
    write_rates: Tensor,
    states: Tensor,
    floor: float,
    row_starts: Tensor,
    requests: Tensor,
) -> Tensor:
    """Each row's reading of its state, for `vectors` that are the queries, keys and values.

    It commits every row, so padding must be a sequence of its own, for an entry that nothing reads.
    """
    if compile_queue.get() is not None:  # fla-core may time its kernels, so it needs a GPU that runs them
        return torch.empty_like(vectors[0])
    entries = requests[row_starts[:-1]]
    # With `use_graph` it lists the chunks on the device. Otherwise it would wait there for the rows' starts.
    readings, states[entries] = chunk_kda()(
        *vectors[:, None], log_decay[None], write_rates[None], initial_state=states[entries], output_final_state=True,
        safe_gate=floor >= SAFE_FLOOR, cu_seqlens=row_starts, use_graph=True,
    )  # fmt: skip
    return readings[0]
