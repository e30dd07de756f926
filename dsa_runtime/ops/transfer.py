"""The prefix cache's device work."""

from itertools import zip_longest

from torch import Tensor

from dsa_runtime.kernels import transfer as kernels
from dsa_runtime.kernels.transfer import MIN_SCALE
from dsa_runtime.memory.paging import MoveKind
from dsa_runtime.ops.registry import op, returns_nothing

_WRITTEN = "page_table", "full", "sliding", "states", "snapshots", "scales"


def _move_state(kind: int, source: int, target: int, state: Tensor, snapshots: Tensor, scales: Tensor | None) -> None:
    """Execute a RESET, a LOAD or a STORE on one recurrent state. With `scales`, its snapshots are int8."""
    if kind == MoveKind.RESET:
        state[target] = 0
    elif kind == MoveKind.LOAD:
        state[target] = snapshots[source] if scales is None else snapshots[source] * scales[source]
    elif scales is None:
        snapshots[target] = state[source]
    else:
        scales[target] = (state[source].abs().amax(-1, keepdim=True) / 127).clamp_min(MIN_SCALE.value)
        snapshots[target] = (state[source] / scales[target] + 0.5).floor()


@op("transfer", tuned=kernels.transfer, fake=returns_nothing, mutates=_WRITTEN)
def transfer(
    commands: Tensor,
    page_table: Tensor,
    full: list[Tensor],
    sliding: list[Tensor],
    states: list[Tensor],
    snapshots: list[Tensor],
    scales: list[Tensor],
    directory: Tensor,
) -> None:
    """Execute int32 commands [count, 3].

    Those of a `MoveKind` come first, happen in order, and act on every tensor of their list. Then (entry, number, page)
    with a positive entry writes the page table, each place at most once. Zeros are padding. Page 0 is not written.

    `full` and `sliding` are planes as `move_rows` takes them. states [entries, ...] pair with snapshots [count, ...].
    The first states may have `scales` [count, ..., 1]: those are float32, share one last size that is a power of two,
    and have int8 snapshots. `directory` holds the `directory_rows` of the five lists.
    """
    planes = {MoveKind.COPY: full, MoveKind.COPY_SLIDING: sliding}
    for kind, source, target in commands[commands[:, 0] < 0].tolist():
        if kind not in planes:
            for tensors in zip_longest(states, snapshots, scales):
                _move_state(kind, source, target, *tensors)
        elif target != 0:
            for plane in planes[kind]:
                plane[target] = plane[source]
    entry, number, page = commands[commands[:, 0] > 0].unbind(1)
    page_table[entry, number] = page
