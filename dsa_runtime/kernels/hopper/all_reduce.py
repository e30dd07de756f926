"""Launches `all_reduce.cu`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.kernels.hopper.nvrtc import compile_kernel, kernel
from dsa_runtime.kernels.launch import multiprocessors

MAX_ROWS = 512
MAX_RANKS = 8
MAX_WIDTH = 8192
WIDTH_STEP = 256  # the values of one warp
EMPTY = -1  # every word of a new inbox
HOP_BYTES = 700_000  # what NVLink is expected to carry in the time of one more hop


def inbox_words(ranks: int, width: int) -> int:
    """The int32 words of one rank's inbox."""
    return 2 * MAX_ROWS * ranks * width // 2


def is_two_shot(ranks: int, message_bytes: int) -> bool:
    """Whether the bytes that a second hop saves are worth its latency."""
    one_shot_bytes = (ranks - 1) * message_bytes
    two_shot_bytes = 2 * one_shot_bytes // ranks
    return one_shot_bytes - two_shot_bytes > HOP_BYTES


class AllReduceKernel:
    """One rank's side. All ranks must launch it with the same numbers of rows, in the same order."""

    def __init__(self, rank: int, inboxes: Sequence[int], width: int, device: torch.device, timeout_s: float) -> None:
        """`inboxes` are the addresses of all ranks' inboxes, as this rank's GPU sees them."""
        self.rank = rank
        self.ranks = len(inboxes)
        self.width = width
        self.timeout_s = timeout_s
        self.max_blocks = multiprocessors(device)
        self._inboxes = torch.tensor(inboxes, dtype=torch.int64, device=device)
        self._turns = torch.zeros(MAX_ROWS, dtype=torch.int32, device=device)
        self._failed = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
        self._kernel = kernel("all_reduce", WIDTH=width, RANKS=self.ranks, MAX_ROWS=MAX_ROWS)
        compile_kernel(self._kernel)  # now, while no other rank waits for this one

    @property
    def failed(self) -> bool:
        """Whether a wait has been given up. No later result means anything. Asking does not wait for the GPU."""
        return bool(self._failed.item())

    def abort(self) -> None:
        """Make every wait give up, now and from now on."""
        self._failed.numpy()[0] = 1

    def __call__(
        self,
        share: Tensor,
        total: Tensor,
        residual: Tensor | None = None,
        gain: Tensor | None = None,
        eps: float = 0.0,
        out: Tensor | None = None,
        values: Tensor | None = None,
        scales: Tensor | None = None,
    ) -> None:
        """Write the sum to `total`. With a residual and a gain, add the one and write the norm to `out`."""
        rows, width = share.shape
        assert rows <= MAX_ROWS and width == self.width and share.is_contiguous()
        exchange = self._inboxes, self._turns, self._failed, int(self.timeout_s * 1e9)
        norm = residual, gain, float(eps), out, total, values, scales
        arguments = share, rows, self.rank, int(is_two_shot(self.ranks, share.nbytes)), *exchange, *norm
        self._kernel(min(rows, self.max_blocks), width // 8, arguments)
