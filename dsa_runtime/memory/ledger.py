"""Every lasting allocation, under its owner's name, beside what the allocator and the driver say."""

from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from dsa_runtime.errors import DsaError

SHARED_BY_LAYERS = ("rope table", "score scratch")


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"


class Ledger:
    """On the meta device it counts without allocating, which is how a model is sized before it loads."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.bytes: Counter[str] = Counter()
        self.phases: dict[str, dict[str, Any]] = {}
        self._allocations: Counter[str] = Counter()
        self._addresses: set[int] = set()
        self._shared: WeakValueDictionary[tuple[object, ...], Tensor] = WeakValueDictionary()

    def empty(self, owner: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        try:
            tensor = torch.empty(shape, dtype=dtype, device=self.device)
        except torch.OutOfMemoryError as error:
            raise DsaError(
                f"{self.device} ran out of memory for the {owner}, after {format_bytes(self.bytes.total())} were "
                "allocated. Free the device, or lower cache.tokens or model.layers."
            ) from error
        self.record(owner, tensor.nbytes)
        self._addresses.add(tensor.data_ptr())
        return tensor

    def zeros(self, owner: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.empty(owner, shape, dtype).zero_()

    def shared_zeros(self, owner: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Like `zeros`, but all callers with the same arguments get the same tensor."""
        key = owner, tuple(shape), dtype
        tensor = self._shared.get(key)
        if tensor is None:
            tensor = self._shared[key] = self.zeros(owner, shape, dtype)
        return tensor

    def record(self, owner: str, count: int) -> None:
        """Book memory that another allocator holds, such as a graph's pool."""
        self.bytes[owner] += count
        self._allocations[owner] += 1

    def mark(self, phase: str) -> None:
        """Keep the first reading of a phase."""
        if phase not in self.phases:
            self.phases[phase] = self.read()

    def read(self) -> dict[str, Any]:
        """The allocator's totals are the process's, and the driver's the whole device's. A CPU has neither.

        `unexplained` is what the driver's total has grown by since the first phase, less the ledger and less the
        growth of the blocks that the allocator keeps for the next step.
        """
        allocated = reserved = driver = unexplained = None
        if self.device.type == "cuda":
            allocated, reserved = torch.cuda.memory_allocated(self.device), torch.cuda.memory_reserved(self.device)
            free, total = torch.cuda.mem_get_info(self.device)
            driver = total - free
            first = next(iter(self.phases.values()), {"allocated": allocated, "reserved": reserved, "driver": driver})
            kept = reserved - allocated - self.bytes["graphs"] - (first["reserved"] - first["allocated"])
            unexplained = driver - first["driver"] - self.bytes.total() - kept
        totals = {"allocated": allocated, "reserved": reserved, "driver": driver, "unexplained": unexplained}
        return {"owners": dict(self.bytes), "ledger": self.bytes.total()} | totals

    def audit(self, model: nn.Module) -> list[str]:
        """What the model holds more often than it should, or without having booked it."""
        warnings = [
            f"{owner}: there are {self._allocations[owner]}, of {format_bytes(self.bytes[owner])} together, where one "
            "should serve all layers"
            for owner in SHARED_BY_LAYERS
            if self._allocations[owner] > 1
        ]
        unbooked = {
            value.untyped_storage().data_ptr(): (f"{name}.{key}".lstrip("."), value.untyped_storage().nbytes())
            for name, module in model.named_modules()
            for key, value in (vars(module) | dict(module.named_buffers(recurse=False))).items()
            if isinstance(value, Tensor) and value.untyped_storage().data_ptr() not in self._addresses
        }
        if unbooked:
            names, sizes = zip(*unbooked.values(), strict=True)
            more = f" and {len(names) - 1} more" if names[1:] else ""
            warnings.append(f"{names[0]}{more}: {format_bytes(sum(sizes))} that are not in the ledger")
        return warnings
