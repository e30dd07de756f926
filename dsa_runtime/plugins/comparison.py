"""The start-up comparison: the same random inputs go through the engine's code before and after it is replaced."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dsa_runtime.errors import DsaError
from dsa_runtime.memory.layout import FP8, FP8_MAX, index_parts, latent_parts
from dsa_runtime.plugins import VARIABLE
from dsa_runtime.plugins.hooks import Hook

# The largest difference that is put down to rounding. A wrong layout or a wrong argument gives about 1.
TOLERANCES = {
    "prologue": 0.06,  # the engine rounds to BF16 in between, which moves some values by a whole FP8 step
    "select": 0.01,  # near-ties at the cut
    "attend": 0.03,
}
ROPE = 64


@dataclass(frozen=True)
class Probe:
    """One call into the engine that a hook must take. `run` returns new tensors, and has the same inputs each time."""

    op: str
    case: str
    hook: Hook
    run: Callable[[], Sequence[Tensor]]


def refuse_obstacles(obstacles: Mapping[str, str | None]) -> None:
    """Stop if any wanted op has a reason why it cannot be replaced, and say which ops can."""
    reasons = [f"{op} cannot be replaced: {reason}." for op, reason in obstacles.items() if reason]
    if not reasons:
        return
    possible = ",".join(op for op, reason in obstacles.items() if not reason)
    remedy = f"Set {VARIABLE}={possible} to replace the rest." if possible else f"Unset {VARIABLE} to start without it."
    raise DsaError(f"{VARIABLE}: {' '.join(reasons)} {remedy}")


def compare(probes: Sequence[Probe]) -> dict[str, float]:
    """Run the probes, apply their hooks, and run them again. Return each op's largest difference, or stop."""
    expected = [probe.run() for probe in probes]
    for hook in dict.fromkeys(probe.hook for probe in probes):
        hook.apply()
    differences: dict[str, float] = {}
    for probe, theirs in zip(probes, expected, strict=True):
        probe.hook.has_replaced = False
        ours = probe.run()
        if not probe.hook.has_replaced:
            raise DsaError(f"{VARIABLE}: {probe.hook.target} did not reach our {probe.op} in {probe.case}.")
        measure = _share_of_other_keys if probe.op == "select" else _relative_error
        for pair in zip(ours, theirs, strict=True):
            difference = measure(*pair)
            if not difference <= TOLERANCES[probe.op]:  # NaN fails too
                raise DsaError(
                    f"{VARIABLE}: our {probe.op} differs from {probe.hook.target} by {difference:.3g} in {probe.case}, "
                    f"and at most {TOLERANCES[probe.op]} is allowed."
                )
            differences[probe.op] = max(difference, differences.get(probe.op, 0.0))
    return differences


def report(engine: str, scopes: Mapping[str, str], differences: Mapping[str, float]) -> None:
    """Print what was replaced. It bypasses logging, which an engine may have silenced."""
    lines = [
        f"{VARIABLE}: replaced {op} in {engine} for {scopes[op]}; the results differ by {difference:.1e}\n"
        for op, difference in differences.items()
    ]
    print("".join(lines), end="", file=sys.stderr, flush=True)


def _relative_error(ours: Tensor, theirs: Tensor) -> float:
    if ours.shape != theirs.shape:
        return torch.inf
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm().clamp_min(1e-30))


def _share_of_other_keys(ours: Tensor, theirs: Tensor) -> float:
    """The largest share of a row's keys that only one side has. The engines' selections have no order."""
    if ours.shape != theirs.shape:
        return torch.inf
    ours = ours.sort(1).values
    theirs = theirs.sort(1).values
    differing = torch.maximum(_count_missing(ours, theirs), _count_missing(theirs, ours))
    return float((differing / (theirs >= 0).sum(1).clamp_min(1)).max())


def _count_missing(keys: Tensor, ascending: Tensor) -> Tensor:
    """How many of each row's keys the same row of `ascending` lacks."""
    places = torch.searchsorted(ascending, keys).clamp_max(ascending.shape[1] - 1)
    return ((ascending.gather(1, places) != keys) & (keys >= 0)).sum(1)


class RandomInputs:
    """Seeded inputs for the probes, from a generator of their own so that the engine's samples do not change."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return torch.randn(shape, generator=self._generator, device="cpu").to(self.device, dtype)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, device="cpu").to(self.device, torch.int32)

    def fill_index_pages(self, pages: Tensor) -> None:
        """Fill uint8 [pages, 8448] with keys of about unit size."""
        keys, scales = index_parts(pages)
        self._fill(keys, scales)

    def fill_latent_slots(self, slots: Tensor) -> None:
        """Fill uint8 [..., 656] with latents of about unit size."""
        latents, scales, rotated = latent_parts(slots, ROPE)
        self._fill(latents, scales)
        rotated.copy_(self.normal(*rotated.shape))

    def _fill(self, values: Tensor, scales: Tensor | None) -> None:
        assert scales is not None
        spread = 64
        values.copy_((self.normal(*values.shape) * spread).clamp(-FP8_MAX, FP8_MAX).to(FP8))
        scales.copy_((1 + self.normal(*scales.shape) / 8) / spread)
