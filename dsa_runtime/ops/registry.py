"""One `torch.library` op for each operation, with the overloads `reference`, `tuned` and perhaps `invariant`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, ParamSpec, TypeVar

import torch

from dsa_runtime.graphs.ranges import stage

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Op(Generic[P, R]):
    reference: Callable[P, R]
    tuned: Callable[P, R]
    invariant: Callable[P, R]

    def pick(self, tuned: bool, invariant: bool = False) -> Callable[P, R]:
        """A reference is invariant only in so far as it is given one row at a time."""
        return (self.invariant if invariant else self.tuned) if tuned else self.reference


def op(
    name: str, *, tuned: Callable[..., object] | None, fake: Callable[..., object], mutates: tuple[str, ...] = (),
    invariant: Callable[..., object] | None = None,
) -> Callable[[Callable[P, R]], Op[P, R]]:  # fmt: skip
    """Register the decorated reference beside its kernel. Both run inside the NVTX range `name`.

    The reference's signature is the schema and its docstring the contract. Unless a contract says otherwise, tensors
    are contiguous. `tuned=None` says that the reference is already the fastest form. Where a row's bits from the
    tuned form depend on the rest of its batch, `invariant` is a form whose bits do not.
    """

    def register(reference: Callable[P, R]) -> Op[P, R]:
        schema = torch.library.infer_schema(reference, mutates_args=mutates)
        forms = {"reference": reference, "tuned": tuned or reference} | ({"invariant": invariant} if invariant else {})
        for overload, function in forms.items():
            qualified = f"dsa_runtime::{reference.__name__}.{overload}"
            torch.library.define(qualified, schema)
            torch.library.impl(qualified, "default", _in_range(name, function))
            torch.library.register_fake(qualified, fake)
        packet = getattr(torch.ops.dsa_runtime, reference.__name__)
        return Op(packet.reference, packet.tuned, packet.invariant if invariant else packet.tuned)

    return register


def _in_range(name: str, function: Callable[..., object]) -> Callable[..., object]:
    def run(*args: object) -> object:
        with stage(name):
            return function(*args)

    return run


def packets() -> dict[str, Any]:
    """Every op that has been registered, by name. Each has the attributes `reference` and `tuned`."""
    return {name: getattr(torch.ops.dsa_runtime, name) for name in torch.ops.dsa_runtime}


def declare_to_inductor() -> None:
    """Say that the ops are opaque. Left to find that out, torch 2.11 first prints each call's whole history."""
    from torch._inductor import lowering  # slow to import

    for packet in packets().values():
        for overload in (getattr(packet, name) for name in packet.overloads()):
            if overload not in lowering.lowerings:
                lowering.make_fallback(overload, layout_constraint=lowering.constrain_to_fake_tensors)
