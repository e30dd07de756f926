"""The prefix cache's device work."""

from torch import Tensor

from dsa_runtime.kernels import transfer as kernels
from dsa_runtime.ops.registry import op

COPY = -1


@op("transfer", tuned=kernels.transfer, fake=lambda *_: None, mutates=("planes", "page_table"))
def transfer(commands: Tensor, planes: list[Tensor], directory: Tensor, page_table: Tensor) -> None:
    """Execute int32 commands [count, 3] on planes as `move_rows` takes them.

    (COPY, source, target) copies a page in every plane. Copies come first, and happen in order. (entry, number, page)
    with a positive entry writes the page table, each place at most once. Zeros are padding.
    """
    for _, source, target in commands[commands[:, 0] == COPY].tolist():
        for plane in planes:
            plane[target] = plane[source]
    entry, number, page = commands[commands[:, 0] > 0].unbind(1)
    page_table[entry, number] = page
