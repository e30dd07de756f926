"""A question to the host from inside a graph, and the wait for its answer. Both go through pinned memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from dsa_runtime.kernels.launch import begin, launch
from dsa_runtime.memory.paging import cdiv

# The places in the int64 tensor `signals`. All but LENGTH hold a ticket, which is a question's number.
ASKED = 0
LENGTH = 1  # of the question, in words
ANSWERED = 2
MISSED = 3  # the device has stopped waiting for this one
SIGNALS = 4

_ASKED = tl.constexpr(ASKED)
_LENGTH = tl.constexpr(LENGTH)
_ANSWERED = tl.constexpr(ANSWERED)
_MISSED = tl.constexpr(MISSED)
BLOCK = 1024


@triton.jit(do_not_specialize=["length"])
def _ask_host_kernel(
    question: tl.tensor, ticket: tl.tensor, inbox: tl.tensor, signals: tl.tensor, length: tl.int32,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program, so that a barrier puts the signal after all of the question."""
    begin(PDL)
    number = tl.load(ticket)
    if number != 0:
        for start in range(0, length, BLOCK):
            at = start + tl.arange(0, BLOCK)
            tl.store(inbox + at, tl.load(question + at, at < length), at < length)
        tl.store(signals + _LENGTH, length)
        tl.debug_barrier()
        tl.atomic_xchg(signals + _ASKED, number, sem="release", scope="sys")


@triton.jit
def _nanoseconds() -> tl.tensor:
    return globaltimer()


@triton.jit(do_not_specialize=["milliseconds"])
def _await_host_kernel(ticket: tl.tensor, signals: tl.tensor, milliseconds: tl.int32, PDL: tl.constexpr) -> None:
    """The next kernel's `begin` waits for this one's end, so it reads the whole answer."""
    begin(PDL)
    number = tl.load(ticket)
    if number != 0:
        now = _nanoseconds()
        deadline = now + milliseconds.to(tl.int64) * 1_000_000
        answered = tl.load(signals + _ANSWERED, volatile=True)
        while (answered < number) & (now < deadline):
            answered = tl.load(signals + _ANSWERED, volatile=True)
            now = _nanoseconds()
        if answered < number:
            tl.store(signals + _MISSED, number)


@triton.jit(do_not_specialize=["length"])
def _fetch_answer_kernel(
    ticket: tl.tensor, outbox: tl.tensor, answer: tl.tensor, length: tl.int32, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A warp reads neighbouring words, which cross the bus together. Each read of its own would take about 20 ns."""
    begin(PDL)
    if tl.load(ticket) != 0:
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        # The host has just written them, so no cache may serve them.
        tl.store(answer + at, tl.load(outbox + at, at < length, volatile=True), at < length)


def ask_host(question: Tensor, ticket: Tensor, inbox: Tensor, signals: Tensor) -> None:
    launch(_ask_host_kernel, (1,), question, ticket, inbox, signals, question.numel(), BLOCK=BLOCK)


def answer_like(ticket: Tensor, signals: Tensor, outbox: Tensor, milliseconds: int) -> Tensor:
    return torch.empty_like(outbox, device=ticket.device)


def await_host(ticket: Tensor, signals: Tensor, outbox: Tensor, milliseconds: int) -> Tensor:
    answer = answer_like(ticket, signals, outbox, milliseconds)
    length = outbox.numel()
    launch(_await_host_kernel, (1,), ticket, signals, milliseconds, num_warps=1)
    launch(_fetch_answer_kernel, (cdiv(length, BLOCK),), ticket, outbox, answer, length, BLOCK=BLOCK)
    return answer
