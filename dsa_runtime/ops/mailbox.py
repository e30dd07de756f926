"""How a region asks the host a question, and waits for the answer, without leaving its graph.

`ticket` is an int64 [1] on the device, with the question's number. While it is 0, both ops do nothing. `inbox`,
`outbox` and `signals` are in the host's memory, which is pinned if the device is a GPU.
"""

import time

from torch import Tensor

from dsa_runtime.kernels import mailbox as kernels
from dsa_runtime.ops.registry import op, returns_nothing

POLL_SECONDS = 1e-4


@op("ask host", tuned=kernels.ask_host, fake=returns_nothing, mutates=("inbox", "signals"))
def ask_host(question: Tensor, ticket: Tensor, inbox: Tensor, signals: Tensor) -> None:
    """Copy an int32 question to the start of the flat `inbox`, then signal its LENGTH, and last that it is ASKED."""
    if number := int(ticket):
        inbox[: question.numel()] = question.flatten()
        signals[kernels.LENGTH] = question.numel()
        signals[kernels.ASKED] = number


@op("await host", tuned=kernels.await_host, fake=kernels.answer_like, mutates=("signals",))
def await_host(ticket: Tensor, signals: Tensor, outbox: Tensor, milliseconds: int) -> Tensor:
    """Wait until the host signals that the question is ANSWERED, and copy the contiguous `outbox` to the device.

    After `milliseconds`, it signals the question as MISSED and waits no longer. Without a question, the result is
    undefined.
    """
    number = int(ticket)
    deadline = time.monotonic() + milliseconds / 1000
    while number and signals[kernels.ANSWERED] < number:
        if time.monotonic() > deadline:
            signals[kernels.MISSED] = number
            break
        time.sleep(POLL_SECONDS)
    return outbox.to(ticket.device, copy=True)
