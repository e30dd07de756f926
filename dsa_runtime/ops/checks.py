"""Refuses a public op's arguments by name. The checks hold for fake tensors too, so they also run in a compiler."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from dsa_runtime.errors import DsaError
from dsa_runtime.kernels.backend import Backend, find_backend

VECTOR_BYTES = 16  # the kernels load this many at once


def backend_of(tensor: Tensor) -> Backend:
    """What a public op runs: the fastest kernels of a tensor's GPU, or the references on a CPU."""
    return find_backend(tensor.device, tuned=tensor.is_cuda)


class Checker:
    """Checks one call's tensors. A size given by name must be the same wherever that name appears."""

    def __init__(self, op: str, cache: Tensor) -> None:
        self.op = op
        self.device = cache.device
        self.sizes: dict[str, int] = {}

    def require(self, condition: bool, cause: str) -> None:
        if not condition:
            raise DsaError(f"{self.op}: {cause}.")

    def tensor(
        self,
        name: str,
        tensor: Tensor,
        dtypes: Sequence[torch.dtype],
        shape: Sequence[int | str] | None,
        strided: bool = False,
        any_strides: bool = False,
    ) -> None:
        """Check a tensor's device, type, shape and layout. Only indices need no alignment.

        `strided` allows gaps between the vectors of the last dimension. `any_strides` is for a tensor whose
        strides the caller has checked.
        """
        if tensor.device != self.device:
            raise DsaError(f"{self.op}: {name} is on the device {tensor.device}, but cache is on {self.device}.")
        if tensor.dtype not in dtypes:
            raise DsaError(
                f"{self.op}: {name} must have the dtype {' or '.join(map(str, dtypes))}, not {tensor.dtype}."
            )
        if shape is not None and not self._has_shape(tensor, shape):
            wanted = ", ".join(
                f"{size}={self.sizes[size]}" if isinstance(size, str) and size in self.sizes else str(size)
                for size in shape
            )
            raise DsaError(f"{self.op}: {name} must have the shape [{wanted}], not {list(tensor.shape)}.")
        if not (any_strides or tensor.is_contiguous() or (strided and tensor.stride(-1) == 1)):
            part = "in its last dimension" if strided else "as a whole"
            raise DsaError(f"{self.op}: {name} must be contiguous {part}, but has the strides {tensor.stride()}.")
        if tensor.dtype not in (torch.int32, torch.int64) and not _is_aligned(tensor, strided):
            raise DsaError(
                f"{self.op}: {name} must have an address and strides that are multiples of {VECTOR_BYTES} bytes. "
                "A contiguous clone has them."
            )

    def _has_shape(self, tensor: Tensor, shape: Sequence[int | str]) -> bool:
        return tensor.dim() == len(shape) and all(
            actual == (self.sizes.setdefault(size, actual) if isinstance(size, str) else size)
            for actual, size in zip(tensor.shape, shape, strict=True)
        )


def _is_aligned(tensor: Tensor, strided: bool) -> bool:
    steps = [stride for stride, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if strided and size > 1]
    address = 0 if is_fake(tensor) else tensor.data_ptr()
    return address % VECTOR_BYTES == 0 and all(step * tensor.itemsize % VECTOR_BYTES == 0 for step in steps)
