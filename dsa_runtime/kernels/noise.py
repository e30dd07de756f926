"""Gumbel noise, and the scores that it gives the logits which the filters keep. The best score is the sample.

Exact noise costs over twice as much as an estimate with the hardware's logarithm. So sampling estimates each slice's
best score, and computes exact scores only in the slices that may hold the winner.
"""

import triton
import triton.language as tl

from dsa_runtime.kernels.survey import load_logits

# SplitMix64's constants.
GOLDEN = 0x9E3779B97F4A7C15
MIX_1 = 0xBF58476D1CE4E5B9
MIX_2 = 0x94D049BB133111EB
_GOLDEN = tl.constexpr(GOLDEN)
_MIX_1 = tl.constexpr(MIX_1)
_MIX_2 = tl.constexpr(MIX_2)

# A bound on how far an estimate lies from the exact score, with room to spare. Its largest error is that of the inner
# logarithm, which is 2**-22 in a value of at least 2**-6.
ESTIMATE_ERROR = tl.constexpr(2**-11)


@triton.jit
def _draw(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """Output number `counter` of SplitMix64."""
    x = state + (counter.to(tl.uint64) + 1) * _GOLDEN
    x = (x ^ (x >> 30)) * _MIX_1
    x = (x ^ (x >> 27)) * _MIX_2
    return x ^ (x >> 31)


@triton.jit
def noise_state(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """What the noise of all tokens at one position is drawn from."""
    return _draw(_draw(seed.to(tl.uint64, bitcast=True), tl.zeros((), tl.int32)), position)


@triton.jit
def _log(x: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """The natural logarithm, or the hardware's estimate of it."""
    if EXACT:
        return tl.log(x)
    else:
        log2 = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
        return log2 * 0.6931471805599453


@triton.jit
def _gumbel(state: tl.tensor, token: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """A token's Gumbel noise."""
    u = tl.minimum(((_draw(state, token) >> 32).to(tl.uint32).to(tl.float32) + 0.5) * 2**-32, 1 - 2**-24)
    # The winners have small u, where 1 - u would round away what tells them apart.
    exponential = tl.where(u < 2**-6, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -_log(1 - u, EXACT))
    return -_log(exponential, EXACT)


@triton.jit
def noisy_scores(
    logits: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    sharpness: tl.tensor,
    cutoff: tl.tensor,
    log_min_p: tl.tensor,
    state: tl.tensor,
    VOCAB: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """The scores of some tokens of a row, with -inf for those that a filter removes. Sharpness is 1 / temperature."""
    value = load_logits(logits, token, VOCAB)
    scaled = (value - top) * sharpness
    is_kept = (value >= cutoff) & (scaled >= log_min_p)
    return tl.where(is_kept, scaled + _gumbel(state, token, EXACT), float("-inf"))
