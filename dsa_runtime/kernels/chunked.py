"""KDA's prefill, through fla-core's chunked kernels."""

import warnings
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from triton.runtime import Autotuner, Heuristics

SAFE_FLOOR = -5  # down to here, 16 rows' decay stays within float32, and fla-core uses the tensor cores throughout
# fla-core would compile and time some hundred variants on first use, which takes minutes and cannot be done inside a
# capture. Each of its kernels keeps the one that is nearest to these sizes instead.
MODULES = (
    "utils.cumsum",
    "kda.chunk_fwd_intra",
    "kda.chunk_fwd_wy",
    "kda.chunk_fwd_h",
    "common.chunk_delta_h",
    "gla.chunk",
)
USUAL_SIZES = {"BS": 32, "BK": 64, "BV": 64, "num_warps": 4, "num_stages": 2}
OTHER_SIZES = {
    "chunk_kda_fwd_kernel_intra_token_parallel": {"BH": 4, "num_warps": 2},
    "chunk_kda_fwd_kernel_intra_sub_chunk": {"BK": 64, "num_stages": 2},
    "chunk_kda_fwd_kernel_inter_solve": {"BK": 32, "num_warps": 1, "num_stages": 2},
    "chunk_kda_fwd_kernel_h_o": {"BV": 32, "num_warps": 4, "num_stages": 2},
}


def _keep_nearest(kernel: Any, sizes: dict[str, int]) -> None:
    """Leave an autotuned kernel only the configuration that agrees with the most of `sizes`. Anything else stays."""
    if isinstance(kernel, Heuristics):
        _keep_nearest(kernel.fn, sizes)
    elif isinstance(kernel, Autotuner):
        kernel.configs = [max(kernel.configs, key=lambda config: len(config.all_kwargs().items() & sizes.items()))]


@cache
def chunk_kda() -> Callable[..., tuple[Tensor, Tensor]]:
    """fla-core's chunked KDA. It is imported on first use, since that takes seconds and opens the GPU."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it would prefer another release of Triton
        for module in MODULES:
            for name, kernel in vars(import_module(f"fla.ops.{module}")).items():
                _keep_nearest(kernel, OTHER_SIZES.get(name, USUAL_SIZES))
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
    entries = requests[row_starts[:-1]]
    # With `use_graph` it lists the chunks on the device. Otherwise it would wait there for the rows' starts.
    readings, states[entries] = chunk_kda()(
        *vectors[:, None], log_decay[None], write_rates[None], initial_state=states[entries], output_final_state=True,
        safe_gate=floor >= SAFE_FLOOR, cu_seqlens=row_starts, use_graph=True,
    )  # fmt: skip
    return readings[0]
