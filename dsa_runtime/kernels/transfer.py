"""The prefix cache's commands for all layers, in one launch."""

from itertools import zip_longest
from math import prod

import triton
import triton.language as tl
from torch import Tensor

from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.memory.paging import MoveKind, cdiv

WORDS = 2048  # of a page or a state, for each program
MIN_SCALE = tl.constexpr(1e-30)
STORE = tl.constexpr(MoveKind.STORE.value)
LOAD = tl.constexpr(MoveKind.LOAD.value)
RESET = tl.constexpr(MoveKind.RESET.value)


def _words(tensor: Tensor) -> int:
    """The 4-byte words of one page or one state."""
    return prod(tensor.shape[1:]) * tensor.itemsize // 4


def directory_rows(
    full: list[Tensor], sliding: list[Tensor], states: list[Tensor], snapshots: list[Tensor], scales: list[Tensor]
) -> list[tuple[int, ...]]:
    """The table by which one launch reaches every layer, with a row for each plane and each recurrent state.

    A row has the command that reads from the tensor, its address, the stride and the size in words of one page or
    state, and the addresses of its snapshots and of their scales.
    """

    def row(kind: MoveKind, tensor: Tensor, *others: Tensor | None) -> tuple[int, ...]:
        addresses = (0 if other is None else other.data_ptr() for other in others)
        return kind.value, tensor.data_ptr(), tensor.stride(0) * tensor.itemsize // 4, _words(tensor), *addresses

    return [
        *(row(MoveKind.COPY, plane, None, None) for plane in full),
        *(row(MoveKind.COPY_SLIDING, plane, None, None) for plane in sliding),
        *(row(MoveKind.STORE, *parts) for parts in zip_longest(states, snapshots, scales)),
    ]


@triton.jit
def _map_pages(
    commands: tl.tensor, count: tl.tensor, page_table: tl.tensor, table_stride: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Execute the commands that write the page table."""
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        entry = tl.load(commands + 3 * index, index < count, 0).to(tl.int64)
        number = tl.load(commands + 3 * index + 1, entry > 0, 0)
        page = tl.load(commands + 3 * index + 2, entry > 0, 0)
        tl.store(page_table + entry * table_stride + number, page, entry > 0)


@triton.jit(do_not_specialize=["count"])
def _transfer_kernel(
    commands: tl.tensor, directory: tl.tensor, page_table: tl.tensor, count: tl.tensor, table_stride: tl.tensor,
    BLOCK: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Execute the commands. A program keeps the same words of one tensor throughout, which keeps them in order."""
    begin(PDL)
    if (tl.program_id(0) == 0) & (tl.program_id(1) == 0):
        _map_pages(commands, count, page_table, table_stride, BLOCK)

    directory += 6 * tl.program_id(1)
    tensor_kind = tl.load(directory)
    stride = tl.load(directory + 2)
    size = tl.load(directory + 3)
    channel = tl.program_id(0) * (BLOCK // WIDTH) + tl.arange(0, BLOCK // WIDTH)[:, None]
    word = channel * WIDTH + tl.arange(0, WIDTH)[None, :]
    units = tl.load(directory + 1).to(tl.pointer_type(tl.int32)) + word
    saved = tl.load(directory + 4)
    scales_address = tl.load(directory + 5)
    exact = saved.to(tl.pointer_type(tl.int32)) + word
    rounded = saved.to(tl.pointer_type(tl.int8)) + word
    scales = scales_address.to(tl.pointer_type(tl.float32)) + channel
    inside = word < size
    has_scale = channel * WIDTH < size
    index = 0
    while tl.load(commands + 3 * index, index < count, 0) < 0:
        command = commands + 3 * index
        kind = tl.load(command)
        source = tl.load(command + 1)
        target = tl.load(command + 2)
        if tensor_kind != STORE:
            if (kind == tensor_kind) & (target > 0):
                tl.store(units + target * stride, tl.load(units + source * stride, inside), inside)
        elif kind == RESET:
            tl.store(units + target * stride, 0, inside)
        elif kind == STORE:
            bits = tl.load(units + source * stride, inside, 0)
            if scales_address == 0:
                tl.store(exact + target * size, bits, inside)
            else:
                state = bits.to(tl.float32, bitcast=True)
                scale = tl.maximum(tl.div_rn(tl.max(tl.abs(state), 1, keep_dims=True), 127.0), MIN_SCALE)
                tl.store(rounded + target * size, tl.floor(tl.div_rn(state, scale) + 0.5).to(tl.int8), inside)
                tl.store(scales + target * (size // WIDTH), scale, has_scale)
        elif kind == LOAD:
            if scales_address == 0:
                bits = tl.load(exact + source * size, inside, 0)
            else:
                scale = tl.load(scales + source * (size // WIDTH), has_scale, 0.0)
                bits = (tl.load(rounded + source * size, inside, 0).to(tl.float32) * scale).to(tl.int32, bitcast=True)
            tl.store(units + target * stride, bits, inside)
        tl.debug_barrier()  # the next command may read in one thread what this one wrote in another
        index += 1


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
    blocks = cdiv(max(map(_words, (*full, *sliding, *states))), WORDS)
    launch(
        _transfer_kernel, (blocks, len(directory)), commands, directory, page_table, len(commands),
        page_table.stride(0), BLOCK=WORDS, WIDTH=states[0].shape[-1] if scales else 128,
    )  # fmt: skip
