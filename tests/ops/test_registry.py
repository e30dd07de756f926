"""An op's named parts reach its implementations whole, and each backend gets its own."""

from typing import NamedTuple

import pytest
import torch
from torch import Tensor

from dsa_runtime.kernels.backend import Backend, find_backend
from dsa_runtime.ops.registry import op


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    power: int


class Counter(NamedTuple):
    calls: Tensor
    step: float


def launcher(x, affine, negate, counter, *, backend, invariant=False):
    """It says which launcher ran, and computes nothing."""
    return torch.full_like(x, {Backend.TRITON: 10, Backend.HOPPER: 20}[backend] + invariant)


@op(
    "test",
    tuned=launcher,
    invariant=lambda *arguments, backend: launcher(*arguments, backend=backend, invariant=True),
    fake=lambda x, affine, negate, counter: x.new_empty(affine.weight.shape),
    mutates=("calls",),
)
def example(x: Tensor, affine: Affine, negate: bool, counter: Counter) -> Tensor:
    counter.calls.add_(counter.step)
    out = x**affine.power * affine.weight + (0 if affine.bias is None else affine.bias)
    return -out if negate else out


@pytest.mark.parametrize("compiled", [False, True])
def test_parts_arrive_whole(compiled):
    picked = example.pick(Backend.REFERENCE)

    def run(x, weight, bias, calls):
        return picked(x, Affine(weight, bias, power=2), True, Counter(calls, step=0.5))

    if compiled:
        run = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    x, weight, calls = torch.tensor([2.0, 3.0]), torch.tensor([10.0, 100.0]), torch.zeros(1)
    assert run(x, weight, None, calls).tolist() == [-40, -900]
    assert run(x, weight, torch.ones(2), calls).tolist() == [-41, -901]
    assert calls.item() == 1


def test_the_schema_is_flat():
    arguments = torch.ops.dsa_runtime.example.reference._schema.arguments
    assert [argument.name for argument in arguments] == ["x", "weight", "bias", "power", "negate", "calls", "step"]
    assert [argument.name for argument in arguments if argument.alias_info] == ["calls"]


def test_two_parts_may_not_share_a_name():
    def twice(first: Affine, second: Affine) -> None: ...

    with pytest.raises(ValueError, match="duplicate parameter name: 'weight'"):
        op("test", tuned=None, fake=twice)(twice)


@pytest.mark.parametrize(
    ("backend", "invariant", "expected"),
    [(Backend.TRITON, False, 10), (Backend.TRITON, True, 11), (Backend.HOPPER, False, 20), (Backend.HOPPER, True, 21)],
)
def test_the_picked_backend_runs_whatever_the_device(backend, invariant, expected):
    x = torch.zeros(1)
    assert example.pick(backend, invariant)(x, Affine(x, None, 1), False, Counter(x.clone(), 1.0)).item() == expected


@pytest.mark.gpu
def test_a_hopper_is_found_unless_triton_runs_alone(triton_alone):
    device = torch.device("cuda", 0)
    assert find_backend(device) is Backend.HOPPER
    triton_alone()
    assert find_backend(device) is Backend.TRITON
