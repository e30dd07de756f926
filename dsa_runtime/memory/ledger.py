"""Every lasting allocation, under its owner's name."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from dsa_runtime.errors import DsaError


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"


class Ledger:
    """On the meta device it counts without allocating, which is how a model is sized before it loads."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.bytes: Counter[str] = Counter()

    def empty(self, owner: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        try:
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
        except torch.OutOfMemoryError as error:
            raise DsaError(
                f"{self.device} ran out of memory for the {owner}, after {format_bytes(self.bytes.total())} were "
                "allocated. Free the device, or lower cache.tokens or model.layers."
            ) from error
        self.record(owner, tensor.nbytes)
        return tensor

    def zeros(self, owner: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.empty(owner, shape, dtype).zero_()

    def record(self, owner: str, count: int) -> None:
        """Book memory that another allocator holds, such as a graph's pool."""
        self.bytes[owner] += count
