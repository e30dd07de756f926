"""Registers each op with `torch.library`, with an overload for its reference and for each backend's kernels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from dsa_runtime.graphs.ranges import stage
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.ops.flattening import Flattening

P = ParamSpec("P")
R = TypeVar("R")
Function = Callable[..., Any]


@dataclass(frozen=True)
class Op(Generic[P, R]):
    """One operation's implementations. They all take the same arguments, by position."""

    name: str
    reference: Callable[P, R]
    kernels: Mapping[Backend, Callable[P, R]]
    invariant_kernels: Mapping[Backend, Callable[P, R]]

    def pick(self, backend: Backend, invariant: bool = False) -> Callable[P, R]:
        """A backend's implementation. If `invariant`, a row's bits do not depend on the rest of its batch.

        A reference is invariant only if it is given one row at a time.
        """
        if backend is Backend.REFERENCE:
            return self.reference
        return self.invariant_kernels[backend] if invariant else self.kernels[backend]


def op(
    stage_name: str,
    *,
    tuned: Function | None,
    fake: Function,
    mutates: tuple[str, ...] = (),
    invariant: Function | None = None,
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Register the decorated reference and its kernels. They all run inside the NVTX range `stage_name`.

    The reference's signature is the schema, and its docstring the contract. Unless a contract says otherwise, tensors
    are contiguous. A parameter may be a NamedTuple, whose fields take its place in the schema and in `mutates`.

    `tuned` launches the kernels; None says that the reference is already the fastest form. Where a row's bits from
    `tuned` depend on the rest of its batch, `invariant` is a launcher whose bits do not. A launcher that has Hopper
    kernels takes the keyword `backend`, and is registered once for each backend. `fake` only allocates the results.
    """

    def register(reference: Callable[P, R]) -> Op[P, R]:
        overloads = _Overloads(reference, stage_name, fake, mutates)
        registered_reference = overloads.add("reference", reference)
        kernels = overloads.add_backends(tuned or reference, suffix="")
        invariant_kernels = kernels if invariant is None else overloads.add_backends(invariant, suffix="_invariant")
        return Op(reference.__name__, registered_reference, kernels, invariant_kernels)

    return register


def returns_nothing(*arguments: object) -> None:
    """The fake of an op that only writes to its arguments."""


def _by_backend(launcher: Function) -> dict[Backend, Function]:
    """A launcher bound to each backend for which it has kernels of its own."""
    if "backend" not in signature(launcher).parameters:
        return {Backend.TRITON: launcher}
    return {backend: partial(launcher, backend=backend) for backend in (Backend.TRITON, Backend.HOPPER)}


class _Overloads:
    """Defines the overloads of one op, which share a schema and a fake."""

    def __init__(self, reference: Function, stage_name: str, fake: Function, mutates: tuple[str, ...]) -> None:
        self._name = reference.__name__
        self._stage_name = stage_name
        self._flattening = Flattening(reference)
        self._schema = self._flattening.schema(mutates)
        self._fake = self._flattening.taking_flat(fake)

    def add(self, overload: str, function: Function) -> Function:
        """Register `function`, and return what calls it through the dispatcher."""
        stage_name = self._stage_name
        implementation = self._flattening.taking_flat(function)

        def in_range(*arguments: object) -> object:
            with stage(stage_name):
                return implementation(*arguments)

        qualified = f"dsa_runtime::{self._name}.{overload}"
        torch.library.define(qualified, self._schema)
        torch.library.impl(qualified, "default", in_range)
        torch.library.register_fake(qualified, self._fake)
        packet = getattr(torch.ops.dsa_runtime, self._name)
        return self._flattening.taking_parts(getattr(packet, overload))

    def add_backends(self, launcher: Function, suffix: str) -> dict[Backend, Function]:
        """Register a launcher for each backend. Hopper runs Triton's kernels where it has none of its own."""
        added = {backend: self.add(backend.value + suffix, bound) for backend, bound in _by_backend(launcher).items()}
        added.setdefault(Backend.HOPPER, added[Backend.TRITON])
        return added


def packets() -> dict[str, Any]:
    """Every registered op's overloads, by the op's name. They take flat arguments, and each op has `reference`."""
    return {name: getattr(torch.ops.dsa_runtime, name) for name in torch.ops.dsa_runtime}


def declare_to_inductor() -> None:
    """Tell Inductor that the ops are opaque. Left to find that out, torch 2.11 prints each call's whole history."""
    from torch._inductor import lowering  # slow to import

    for packet in packets().values():
        for name in packet.overloads():
            overload = getattr(packet, name)
            if overload not in lowering.lowerings:
                lowering.make_fallback(overload, layout_constraint=lowering.constrain_to_fake_tensors)
