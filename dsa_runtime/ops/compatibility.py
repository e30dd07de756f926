"""Serves callers that pass `tuned: bool` in place of a `Backend`, or flat arguments in place of an op's parts.

Nothing new should use it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from dsa_runtime.kernels.backend import Backend, find_backend
from dsa_runtime.ops.flattening import Flattening


def by_device(launchers: Mapping[Backend, Callable[..., Any]]) -> Callable[..., Any]:
    """A launcher that finds its backend on each call, from the device of its first tensor."""
    triton = launchers[Backend.TRITON]
    hopper = launchers.get(Backend.HOPPER)
    if hopper is None:
        return triton

    def call(*arguments: Any) -> object:
        first = arguments[0]
        while isinstance(first, tuple | list):
            first = first[0]
        launcher = hopper if find_backend(first.device) is Backend.HOPPER else triton
        return launcher(*arguments)

    return call


def taking_either(flattening: Flattening, overload: Any) -> Callable[..., Any]:
    """`Flattening.taking_parts`, which also lets a flat list of arguments through and shows the overload's schema."""
    if not flattening.has_parts:
        return overload
    taking_parts = flattening.taking_parts(overload)
    flat_count = len(flattening.flat_parameters)

    def call(*arguments: object) -> object:
        if len(arguments) == flat_count:
            return overload(*arguments)
        return taking_parts(*arguments)

    call._schema = overload._schema  # type: ignore[attr-defined]
    return call
