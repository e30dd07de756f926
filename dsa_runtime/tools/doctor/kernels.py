"""Holds the kernels to their references, on the inputs that a real run gives them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.config.shapes import Shapes
from dsa_runtime.ops import topk
from dsa_runtime.tools.corpus import source_tokens
from dsa_runtime.tools.doctor.check import Failed, NotRun
from dsa_runtime.tools.doctor.writers import index_keys, latents
from dsa_runtime.tools.driver import Driver

TOLERANCE = 0.03  # one rounding to FP8 that went the other way, or as many near-ties
WORKING_MEMORY = "scratch", "exchange"  # the arguments that a kernel writes only for its own use
BY_ENTRY = "states", "histories"  # the arguments whose entry 0 belongs to padding, which a kernel may spoil


def _difference(found: Tensor, expected: Tensor) -> float:
    """The relative error of floats, and the share of integers that differ."""
    if not found.is_floating_point():
        return (found != expected).sum().item() / max(found.numel(), 1)
    found, expected = found.float(), expected.float()
    same = (found == expected) | (found.isnan() & expected.isnan())
    error = (
        (found - expected).masked_fill(same, 0).norm() / expected.nan_to_num(0, 0, 0).norm().clamp_min(1e-30)
    ).item()
    return math.inf if math.isnan(error) else error


def _selection_difference(found: Tensor, expected: Tensor) -> float:
    rows = torch.arange(len(found), device=found.device)[:, None] << 32
    found, expected = ((selection + rows)[selection >= 0] for selection in (found, expected))
    return 1 - (torch.isin(found, expected).sum().item() + 1) / (max(len(found), len(expected)) + 1)


class _Comparing(TorchDispatchMode):
    """Runs each kernel's reference beside it, once for each shape."""

    def __init__(self, shapes: Shapes) -> None:
        super().__init__()
        self.shapes = shapes
        self.worst: dict[str, float] = {}
        self._seen: set[tuple[object, ...]] = set()

    def __torch_dispatch__(self, op: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if op.namespace != "dsa_runtime" or op._overloadname == "reference":
            return op(*args, **kwargs or {})
        if (key := (op, *(leaf.shape for leaf in tree_leaves(args) if isinstance(leaf, Tensor)))) in self._seen:
            return op(*args)
        self._seen.add(key)
        name = op.overloadpacket.__name__
        copies = list(args)
        written = [
            index
            for index, argument in enumerate(op._schema.arguments)
            if argument.alias_info is not None and argument.name not in WORKING_MEMORY and args[index] is not None
        ]
        for index in written:
            copies[index] = tree_map_only(Tensor, Tensor.clone, args[index])
        before = [tree_map_only(Tensor, Tensor.clone, args[index]) for index in written]
        expected = op.overloadpacket.reference(*copies)
        found = op(*args)
        compare = _selection_difference if name.startswith("select") else _difference
        errors = [
            compare(*pair)
            for pair in zip(tree_leaves(found), tree_leaves(expected), strict=True)
            if pair[0] is not None
        ]
        for index, old in zip(written, before, strict=True):
            for versions in zip(*map(tree_leaves, (args[index], copies[index], old)), strict=True):
                if op._schema.arguments[index].name == "cache":
                    versions = tuple(self._decode(name, cache) for cache in versions)
                if op._schema.arguments[index].name in BY_ENTRY:
                    versions = tuple(tensor[1:] for tensor in versions)
                changed = (versions[0] != versions[2]) | (versions[1] != versions[2])
                errors.append(_difference(versions[0][changed], versions[1][changed]))
        self.worst[name] = max([self.worst.get(name, 0), *errors])
        return found

    def _decode(self, writer: str, cache: Tensor) -> Tensor:
        return (
            latents(cache, self.shapes.mla.rope)
            if writer in ("store_latent", "fused_attention", "unquantized_attention")
            else index_keys(cache, self.shapes.indexer.pool)
        )


def against_references(driver: Driver) -> str:
    """Run two short requests uncaptured, with each kernel's reference beside it."""
    core = driver.core
    if not core.config.execution.variant.tuned:
        raise NotRun(f"the kernels in use are the {core.config.execution.summary['kernels']}")
    kv_cache = core.runner.kv_cache
    for tensor in (*kv_cache.paged(), *(recurrence.records for recurrence in kv_cache.recurrent.values())):
        tensor.zero_()

    new_tokens = 2 * core.config.speculative.rows
    params = SamplingParams(max_tokens=new_tokens, temperature=0.8, top_p=0.9, seed=0, top_logprobs=5, ignore_eos=True)
    top_k = core.config.shapes.indexer.top_k
    with core.executor.uncaptured(), _Comparing(core.config.shapes) as comparing:
        for length in top_k // 2 + 1, 2 * top_k + 8:  # with the shortcut, and past it
            core.flush_cache()
            driver.generate([source_tokens(core.inputs, min(length, core.capacity.max_context - new_tokens))], params)
    if bad := [f"{name} by {error:.1%}" for name, error in comparing.worst.items() if error > TOLERANCE]:
        raise Failed(f"these differ from their references: {', '.join(bad)}")
    name = max(comparing.worst, key=comparing.worst.__getitem__)
    return f"{len(comparing.worst)} ops in use; {name} differs most, by {comparing.worst[name]:.2%}"


def exact_topk(device: torch.device) -> str:
    """Check top-k against Python's stable sort, for which both zeros are equal."""
    width = 32768
    k = 2048
    chance = torch.Generator().manual_seed(0)
    noise = torch.rand(width, generator=chance)
    cases = {
        "near-ties": (torch.arange(width, dtype=torch.int32) // 4 + 0x3F800000).view(torch.float32),
        "ties": torch.where(noise < 0.003, 1 + noise, torch.where(noise < 0.5, 0.0, -0.0)),
        "NaN": torch.where(noise < 0.97, torch.nan, torch.where(noise < 0.98, -torch.inf, noise)),
        "random scores": torch.randn(width, generator=chance),
    }
    lengths = torch.full((len(cases),), width, dtype=torch.int32, device=device)
    found = topk(torch.stack(list(cases.values())).to(device), lengths, k).tolist()
    for (name, scores), picked in zip(cases.items(), found, strict=True):
        ranks = [(1, 0.0) if math.isnan(score) else (0, -score) for score in scores.tolist()]
        if picked != sorted(sorted(range(width), key=ranks.__getitem__)[:k]):
            raise Failed(f"ops.topk is not exact on {name}")
    return f"on {', '.join(cases)}"
