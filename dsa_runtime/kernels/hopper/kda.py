"""Launches `kda.cu` and `kda_step.cu`."""

from torch import Tensor

from dsa_runtime.kernels.hopper.nvrtc import is_hopper, kernel
from dsa_runtime.kernels.launch import multiprocessors

THREADS = 256


def fits(states: Tensor) -> bool:
    """A row ends with a logit for each head, and the next one must begin at a multiple of 8 bytes."""
    return is_hopper(states.device) and states.shape[1] % 4 == 0


def _sizes(states: Tensor, floor: float, row_starts: Tensor, requests: Tensor, slots: Tensor) -> tuple[object, ...]:
    return row_starts, requests, slots, len(row_starts) - 1, len(slots), *states.shape[:2], float(floor)


def kda(
    mixed: Tensor, forget: Tensor, strength: Tensor, gate: Tensor, records: Tensor | None, histories: Tensor,
    states: Tensor, taps: Tensor, log_rate: Tensor, bias: Tensor, gain: Tensor, floor: float, eps: float,
    row_starts: Tensor, requests: Tensor, slots: Tensor, window: int,
) -> Tensor:  # fmt: skip
    out, layer = gate.new_empty(gate.shape), (histories, states, taps, log_rate, bias)
    rows = [value for part in (mixed, forget, strength, gate) for value in (part, part.stride(0))]
    jobs, shared = (len(row_starts) - 1) * states.shape[1], (*layer, *rows, gain, float(eps), out)
    if window == 1 and records is None:
        # A head is split only while each of its blocks gets a multiprocessor.
        splits = next((n for n in (4, 2) if n * jobs <= multiprocessors(states.device)), 1)
        arguments = requests, slots, *states.shape[:2], float(floor), *shared
        blocks, threads = splits * len(slots) * states.shape[1], THREADS if splits == 1 else THREADS // 2
        kernel("kda_step", SPLITS=splits)(blocks, threads, arguments, 0, splits)
    else:
        arguments = *_sizes(states, floor, row_starts, requests, slots), None, records, *shared
        kernel("kda", RECORD=records is not None, REPLAY=False)(jobs, THREADS, arguments)
    return out


def replay(
    directory: Tensor, states: Tensor, floor: float, row_starts: Tensor, requests: Tensor, slots: Tensor
) -> None:
    """`states` are any one layer's."""
    arguments = *_sizes(states, floor, row_starts, requests, slots), directory, *[None] * 15, 0.0, None
    blocks = len(directory) * (len(row_starts) - 1) * states.shape[1]
    kernel("kda", RECORD=False, REPLAY=True)(blocks, THREADS, arguments)
