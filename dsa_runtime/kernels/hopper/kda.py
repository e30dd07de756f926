"""Launches `kda.cu` and `kda_step.cu`."""

from torch import Tensor

from dsa_runtime.kernels.arguments import ChainRows, KdaInputs, KdaState, KdaWeights
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.launch import multiprocessors

THREADS = 256


def fits(states: Tensor) -> bool:
    """Whether the heads suit the kernels. A row ends with a logit for each, and the next must begin at 8 bytes."""
    return states.shape[1] % 4 == 0


def _sizes(states: Tensor, floor: float, chains: ChainRows) -> tuple[object, ...]:
    """The leading arguments of `kda.cu`."""
    row_starts, requests, slots, _ = chains
    entries, heads = states.shape[:2]
    return row_starts, requests, slots, len(row_starts) - 1, len(slots), entries, heads, float(floor)


def _step_splits(jobs: int, sms: int) -> int:
    """The CUDA blocks that share one head. A head is split only while each of them gets a multiprocessor."""
    if 4 * jobs <= sms:
        return 4
    return 2 if 2 * jobs <= sms else 1


def kda(
    inputs: KdaInputs, gate: Tensor, records: Tensor | None, state: KdaState, weights: KdaWeights, chains: ChainRows
) -> Tensor:
    entries, heads = state.states.shape[:2]
    jobs = (len(chains.row_starts) - 1) * heads
    out = gate.new_empty(gate.shape)
    layer = *state, weights.taps, weights.log_rate, weights.bias
    strided_rows = [value for tensor in (*inputs, gate) for value in (tensor, tensor.stride(0))]
    common = *layer, *strided_rows, weights.gain, float(weights.eps), out
    arguments: tuple[object, ...]
    if chains.max_query_len == 1 and records is None:
        splits = _step_splits(jobs, multiprocessors(gate.device))
        threads = THREADS if splits == 1 else THREADS // 2
        arguments = chains.requests, chains.slots, entries, heads, float(weights.floor), *common
        kernel("kda_step", SPLITS=splits)(splits * len(chains.slots) * heads, threads, arguments, 0, splits)
    else:
        no_directory = None
        arguments = *_sizes(state.states, weights.floor, chains), no_directory, records, *common
        kernel("kda", RECORD=records is not None, REPLAY=False)(jobs, THREADS, arguments)
    return out


def replay(directory: Tensor, states: Tensor, floor: float, chains: ChainRows) -> None:
    """Commit every layer's records in one launch. `states` are any one layer's, and give only the sizes."""
    # The directory stands in for one layer's records, state, weights and inputs. There is no norm and no result.
    unused = *[None] * 15, 0.0, None
    arguments = *_sizes(states, floor, chains), directory, *unused
    blocks = len(directory) * (len(chains.row_starts) - 1) * states.shape[1]
    kernel("kda", RECORD=False, REPLAY=True)(blocks, THREADS, arguments)
