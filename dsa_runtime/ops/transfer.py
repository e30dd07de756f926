"""The prefix cache's device work."""

from itertools import zip_longest

from torch import Tensor

from dsa_runtime.kernels import transfer as kernels
from dsa_runtime.kernels.transfer import MIN_SCALE
from dsa_runtime.memory.paging import MoveKind
from dsa_runtime.ops.registry import op

_WRITTEN = "page_table", "full", "window", "states", "checkpoints", "scales"


@op("transfer", tuned=kernels.transfer, fake=lambda *_: None, mutates=_WRITTEN)
def transfer(
    commands: Tensor, page_table: Tensor, full: list[Tensor], window: list[Tensor], states: list[Tensor],
    checkpoints: list[Tensor], scales: list[Tensor], directory: Tensor,
) -> None:  # fmt: skip
    """Execute int32 commands [count, 3].

    Those of a `Kind` come first, happen in order, and act on every tensor of their list. Then (entry, number, page)
    with a positive entry writes the page table, each place at most once. Zeros are padding. Page 0 is not written.

    `full` and `window` are planes as `move_rows` takes them. states [entries, ...] pair with checkpoints [count, ...].
    The first states may have `scales` [count, ..., 1]: those are float32, share one last size that is a power of two,
    and have int8 checkpoints. `directory` holds the `directory_rows` of the five lists.
    """
    for kind, source, target in commands[commands[:, 0] < 0].tolist():
        for plane in {MoveKind.COPY: full, MoveKind.COPY_SLIDING: window}.get(kind, ()) if target else ():
            plane[target] = plane[source]
        for state, saved, scale in zip_longest(states, checkpoints, scales):
            if kind == MoveKind.RESET:
                state[target] = 0
            elif kind == MoveKind.LOAD:
                state[target] = saved[source] if scale is None else saved[source] * scale[source]
            elif kind == MoveKind.STORE and scale is None:
                saved[target] = state[source]
            elif kind == MoveKind.STORE:
                scale[target] = (state[source].abs().amax(-1, keepdim=True) / 127).clamp_min(MIN_SCALE.value)
                saved[target] = (state[source] / scale[target] + 0.5).floor()
    entry, number, page = commands[commands[:, 0] > 0].unbind(1)
    page_table[entry, number] = page
