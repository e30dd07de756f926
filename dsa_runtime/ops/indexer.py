"""The indexer prologue: from hidden states to index queries and gates, and to keys in the cache."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from dsa_runtime.kernels import prologue as kernels
from dsa_runtime.memory.layout import FP8, index_parts
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.registry import op
from dsa_runtime.ops.rowwise import quantize, rope

KEY_NORM_EPS = 1e-6


def hadamard_matrix(dim: int, device: torch.device) -> Tensor:
    """The orthonormal Walsh-Hadamard matrix, for a dim that is a power of two."""
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < dim:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix * dim**-0.5


def _butterflies(x: Tensor, matrix: Tensor) -> Tensor:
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


def _encode(
    x: Tensor, table: Tensor, positions: Tensor, cache: Tensor, interleaved: bool, hadamard: bool, ue8m0: bool
) -> tuple[Tensor, Tensor | None]:
    """Float32 [rows, heads, dim] as vectors [rows * heads, dim] of the cache's type, and their scales."""
    return encode_index(rope.reference(x, table, positions, interleaved).flatten(0, 1), cache, hadamard, ue8m0)


def encode_index(x: Tensor, cache: Tensor, hadamard: bool, ue8m0: bool) -> tuple[Tensor, Tensor | None]:
    """Float32 vectors in the cache's type, and their scales."""
    if hadamard:
        x = x @ hadamard_matrix(x.shape[1], x.device)
    return quantize.reference(x, ue8m0) if cache.dtype == torch.uint8 else (x.to(cache.dtype), None)


@op("prologue", tuned=kernels.store_index, fake=lambda *_: None, mutates=("cache",))
def store_index(keys: Tensor, scales: Tensor | None, slots: Tensor, cache: Tensor, reserved: int) -> None:
    """Write keys [rows, dim] and, to an FP8 cache, their scales [rows, 1].

    Like every cache writer, it skips negative slots and the slot `reserved`; -1 reserves none.
    """
    kept = (slots >= 0) & (slots != reserved)
    at = slots[kept].long() // PAGE, slots[kept].long() % PAGE
    cached_keys, cached_scales = index_parts(cache)
    cached_keys[at] = keys[kept]
    if cached_scales is not None and scales is not None:
        cached_scales[at] = scales[kept, 0]


@op(
    "prologue",
    tuned=kernels.prologue_keys,
    invariant=partial(kernels.prologue_keys, invariant=True),
    fake=lambda *_: None,
    mutates=("cache",),
)
def prologue_keys(
    x: Tensor, key_gate_weight: Tensor, gain: Tensor, bias: Tensor, table: Tensor, positions: Tensor, slots: Tensor,
    cache: Tensor, reserved: int, interleaved: bool, hadamard: bool, ue8m0: bool,
) -> None:  # fmt: skip
    """The key side of `prologue` alone, for passes that score nothing."""
    keys = key_norm.reference(x.float() @ key_gate_weight[: len(gain)].float().T, gain, bias)
    values, scales = _encode(keys[:, None], table, positions, cache, interleaved, hadamard, ue8m0)
    store_index.reference(values, scales, slots, cache, reserved)


def _queries_like(x: Tensor, key_gate_weight: Tensor, gain: Tensor, *args: Tensor) -> tuple[Tensor, Tensor]:
    rows, dim, cache = x.shape[0], gain.shape[0], args[4]
    heads = key_gate_weight.shape[0] - dim
    queries = x.new_empty(rows, heads, dim, dtype=FP8 if cache.dtype == torch.uint8 else cache.dtype)
    return queries, x.new_empty(rows, heads, dtype=torch.float32)


@op(
    "prologue",
    tuned=kernels.prologue,
    invariant=partial(kernels.prologue, invariant=True),
    fake=_queries_like,
    mutates=("cache",),
)
def prologue(
    x: Tensor, key_gate_weight: Tensor, gain: Tensor, bias: Tensor, table: Tensor, positions: Tensor, slots: Tensor,
    cache: Tensor, reserved: int, interleaved: bool, hadamard: bool, ue8m0: bool, latent: Tensor,
    latent_scale: Tensor | None, query_weight: Tensor, query_scale: Tensor | None, two_streams: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Write each row's index key, and return its queries [rows, heads, dim] and float32 gates [rows, heads].

    x [rows, hidden] and key_gate_weight [dim + heads, hidden], key rows first, give the key and the gates. The key
    passes a LayerNorm with float32 gain and bias. `latent` and `query_weight` are operands of `linear`. Keys and
    queries are rotated, optionally transformed, and take the cache's type: FP8 for a uint8 cache. The gates absorb the
    queries' scales and (heads * dim) ** -0.5.
    """
    rows, dim = len(x), len(gain)
    form = interleaved, hadamard, ue8m0
    prologue_keys.reference(x, key_gate_weight, gain, bias, table, positions, slots, cache, reserved, *form)
    raw = linear.reference(latent, latent_scale, query_weight, query_scale, x.dtype)
    queries, scales = _encode(raw.float().view(rows, -1, dim), table, positions, cache, *form)
    gates = x.float() @ key_gate_weight[dim:].float().T * raw.shape[1] ** -0.5
    return queries.view(rows, -1, dim), gates if scales is None else gates * scales.view(rows, -1)
