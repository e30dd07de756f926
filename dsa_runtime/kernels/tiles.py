"""Steps on float32 tiles [vectors, width] that several kernels fuse."""

import triton
import triton.language as tl

from dsa_runtime.memory import layout

PAGE = tl.constexpr(layout.PAGE)
GROUP = tl.constexpr(layout.GROUP)
FP8_MAX = tl.constexpr(layout.FP8_MAX)
MIN_AMAX = tl.constexpr(layout.MIN_AMAX)
INF_KEY = tl.constexpr(0x7F800000)
NAN_KEY = tl.constexpr(-0x7F800001)


@triton.jit
def _partner(x: tl.tensor, DISTANCE: tl.constexpr) -> tl.tensor:
    """Column c of the result is column c ^ DISTANCE of x."""
    # A pair's sum less one member is the other, exactly so in integers. This costs one shuffle at most.
    pairs = tl.reshape(x.to(tl.int32, bitcast=True), (x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE))
    return tl.reshape(tl.sum(pairs, 2, keep_dims=True) - pairs, x.shape).to(tl.float32, bitcast=True)


@triton.jit
def rotate(x: tl.tensor, table: tl.tensor, position: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """RoPE on the first 64 columns. A row of the table holds 32 cosines, then 32 sines."""
    DISTANCE: tl.constexpr = 1 if INTERLEAVED else 32
    column = tl.arange(0, x.shape[1])[None, :]
    angle = table + position.to(tl.int64) * 64 + (column // 2 if INTERLEAVED else column) % 32
    cos = tl.load(angle)
    sin = tl.load(angle + 32)
    rotated = x * cos + _partner(x, DISTANCE) * tl.where((column & DISTANCE) == 0, -sin, sin)
    return tl.where(column < 64, rotated, x)


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    """The orthonormal Walsh-Hadamard transform of 128 columns."""
    column = tl.arange(0, 128)[None, :]
    for level in tl.static_range(7):
        x = _partner(x, 1 << level) + tl.where((column & (1 << level)) == 0, x, -x)
    return x * 128**-0.5


@triton.jit
def to_fp8(x: tl.tensor, UE8M0: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """e4m3 values and one scale for each vector."""
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), MIN_AMAX), FP8_MAX)
    if UE8M0:  # any mantissa bit carries into the exponent
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    # BF16 inputs often fall exactly between two FP8 values, where a fast division would round either way.
    return tl.div_rn(x, scale[:, None]).to(tl.float8e4nv), scale


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Clamped SwiGLU. Unlike a minimum, a comparison keeps a NaN."""
    gate = tl.where(gate > limit, limit, gate)
    up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def sum_splits(partials: tl.tensor, stride: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr) -> tl.tensor:
    """Finish a split-K product, given pointers into its first split."""
    total = tl.load(partials, mask, 0.0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * stride, mask, 0.0)
    return total


@triton.jit
def to_key(x: tl.tensor) -> tl.tensor:
    """An int32 that sorts as x does, with both zeros equal and NaN just below -inf."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > INF_KEY, NAN_KEY, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def from_key(key: tl.tensor) -> tl.tensor:
    """The float that `to_key` made a key from."""
    magnitude = tl.abs(key).to(tl.float32, bitcast=True)
    return tl.where(key < 0, -magnitude, magnitude)


@triton.jit
def midpoint(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The mean of two keys, rounded up, without overflow."""
    return (low | high) - ((low ^ high) >> 1)
