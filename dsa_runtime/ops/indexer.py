"""The indexer prologue: from hidden states to index queries and gates, and to keys in the cache."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import prologue as kernels
from dsa_runtime.kernels.arguments import CacheTarget, IndexFormat, KeyWeights, QueryProjection, Rope
from dsa_runtime.memory.layout import index_dtype, index_parts
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.registry import op, returns_nothing
from dsa_runtime.ops.rowwise import quantize, rope

KEY_NORM_EPS = 1e-6


def hadamard_matrix(dim: int, device: torch.device) -> Tensor:
    """The orthonormal Walsh-Hadamard matrix, for a dim that is a power of two."""
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < dim:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix * dim**-0.5


def _butterflies(x: Tensor, matrix: Tensor) -> Tensor:
    """`transform` by sums and differences, whose order does not depend on the number of vectors."""
    for bit in range(len(matrix).bit_length() - 1):
        first, second = x.view(-1, 2, 1 << bit).unbind(1)
        x = torch.stack([first + second, first - second], dim=1)
    return x.view(-1, len(matrix)) * matrix[0, 0]


@op("prologue", tuned=None, invariant=_butterflies, fake=lambda x, _: x.new_empty(x.shape))
def transform(x: Tensor, matrix: Tensor) -> Tensor:
    """Float32 x [vectors, dim] times the `hadamard_matrix`."""
    return x @ matrix


@op("prologue", tuned=None, fake=lambda keys, *_: keys.new_empty(keys.shape))
def key_norm(keys: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
    """The LayerNorm of float32 keys [rows, dim]. It is an op so that no compiler orders its sums by the batch."""
    return F.layer_norm(keys, gain.shape, gain, bias, KEY_NORM_EPS)


def encode_index(x: Tensor, cache: Tensor, encoding: IndexFormat) -> tuple[Tensor, Tensor | None]:
    """Float32 vectors in the cache's type, and their scales."""
    if encoding.hadamard:
        x = x @ hadamard_matrix(x.shape[1], x.device)
    if cache.dtype == torch.uint8:
        return quantize.reference(x, encoding.ue8m0)
    return x.to(cache.dtype), None


@op("prologue", tuned=kernels.store_index, fake=returns_nothing, mutates=("cache",))
def store_index(keys: Tensor, scales: Tensor | None, target: CacheTarget) -> None:
    """Write keys [rows, dim] and, to an FP8 cache, their scales [rows, 1]."""
    kept = (target.slots >= 0) & (target.slots != target.reserved)
    slots = target.slots[kept].long()
    cached_keys, cached_scales = index_parts(target.cache)
    cached_keys[slots // PAGE, slots % PAGE] = keys[kept]
    if cached_scales is not None and scales is not None:
        cached_scales[slots // PAGE, slots % PAGE] = scales[kept, 0]


@op(
    "prologue",
    tuned=kernels.prologue_keys,
    invariant=partial(kernels.prologue_keys, invariant=True),
    fake=returns_nothing,
    mutates=("cache",),
)
def prologue_keys(
    x: Tensor, weights: KeyWeights, angles: Rope, target: CacheTarget, interleaved: bool, encoding: IndexFormat
) -> None:
    """The key side of `prologue` alone, for passes that score nothing."""
    key_weight = weights.key_gate_weight[: len(weights.gain)]
    keys = key_norm.reference(x.float() @ key_weight.float().T, weights.gain, weights.bias)
    keys = rope.reference(keys[:, None], angles.table, angles.positions, interleaved)
    values, scales = encode_index(keys.flatten(0, 1), target.cache, encoding)
    store_index.reference(values, scales, target)


def queries_like(x: Tensor, heads: int, dim: int, cache: Tensor) -> tuple[Tensor, Tensor]:
    """Empty index queries and gates for the rows of x."""
    queries = x.new_empty(x.shape[0], heads, dim, dtype=index_dtype(cache))
    return queries, x.new_empty(x.shape[0], heads, dtype=torch.float32)


def _fake_prologue(
    x: Tensor, weights: KeyWeights, angles: Rope, target: CacheTarget, *_: object
) -> tuple[Tensor, Tensor]:
    dim = weights.gain.shape[0]
    return queries_like(x, weights.key_gate_weight.shape[0] - dim, dim, target.cache)


@op(
    "prologue",
    tuned=kernels.prologue,
    invariant=partial(kernels.prologue, invariant=True),
    fake=_fake_prologue,
    mutates=("cache",),
)
def prologue(
    x: Tensor,
    weights: KeyWeights,
    angles: Rope,
    target: CacheTarget,
    interleaved: bool,
    encoding: IndexFormat,
    query: QueryProjection,
    two_streams: bool,
) -> tuple[Tensor, Tensor]:
    """Write each row's index key, and return its queries [rows, heads, dim] and float32 gates [rows, heads].

    x [rows, hidden] gives the key and the gates, and the key passes a LayerNorm. Keys and queries are rotated,
    optionally transformed, and take the cache's type: FP8 for a uint8 cache. The gates are multiplied by the queries'
    scales and by (heads * dim) ** -0.5. With `two_streams` the kernels may run the two GEMMs side by side.
    """
    rows = len(x)
    dim = len(weights.gain)
    prologue_keys.reference(x, weights, angles, target, interleaved, encoding)
    raw = linear.reference(*query, x.dtype)
    rotated = rope.reference(raw.float().view(rows, -1, dim), angles.table, angles.positions, interleaved)
    queries, scales = encode_index(rotated.flatten(0, 1), target.cache, encoding)
    gates = x.float() @ weights.key_gate_weight[dim:].float().T * raw.shape[1] ** -0.5
    if scales is not None:
        gates = gates * scales.view(rows, -1)
    return queries.view(rows, -1, dim), gates
