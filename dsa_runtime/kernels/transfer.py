"""Page copies for all layers, and page-table writes, in one launch."""

import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.kernels.tiles import PAGE
from dsa_runtime.memory import layout
from dsa_runtime.memory.layout import cdiv

WORDS = 2048  # of a page, for each program


@triton.jit(do_not_specialize=["count"])
def _transfer_kernel(
    commands: tl.tensor, directory: tl.tensor, page_table: tl.tensor, count: tl.tensor, table_stride: tl.tensor,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A thread keeps the same words of a plane's pages through all copies, which keeps those in order."""
    begin(PDL)
    lane = tl.arange(0, BLOCK)
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        for start in range(0, count, BLOCK):
            command = commands + 3 * (start + lane)
            entry = tl.load(command, start + lane < count, 0).to(tl.int64)
            number, page = tl.load(command + 1, entry > 0, 0), tl.load(command + 2, entry > 0, 0)
            tl.store(page_table + entry * table_stride + number, page, entry > 0)

    directory += 3 * tl.program_id(1)
    word = tl.program_id(0) * BLOCK + lane
    plane, page_words = tl.load(directory).to(tl.pointer_type(tl.int32)) + word, tl.load(directory + 1)
    inside, index = word < PAGE * tl.load(directory + 2), 0
    while tl.load(commands + 3 * index, index < count, 0) < 0:
        source, target = tl.load(commands + 3 * index + 1), tl.load(commands + 3 * index + 2)
        tl.store(plane + target * page_words, tl.load(plane + source * page_words, inside), inside)
        index += 1


def transfer(commands: Tensor, planes: list[Tensor], directory: Tensor, page_table: Tensor) -> None:
    blocks = cdiv(layout.PAGE * max(plane.shape[2] for plane in planes) // 4, WORDS)
    launch(
        _transfer_kernel, (blocks, len(planes)), commands, directory, page_table, len(commands), page_table.stride(0),
        BLOCK=WORDS,
    )  # fmt: skip
