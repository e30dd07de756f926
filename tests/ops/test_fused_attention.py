"""Attention between a layer's down-projections and its output projection, against MLA's unabsorbed form in float64."""

from itertools import cycle
from typing import NamedTuple

import pytest
import torch

from dsa_runtime.kernels.arguments import CacheTarget, MlaWeights, Rope
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper import fused_attention as hopper
from dsa_runtime.ops.fused_attention import fused_attention
from dsa_runtime.ops.linear import linear
from dsa_runtime.ops.rowwise import add_rms_norm_fp8
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_attend import read
from tests.ops.test_linear import meaning
from tests.tensors import BF16, FP8, I32, angle_table, error, latent_cache, random_weight

pytestmark = pytest.mark.usefixtures("on_device")

EPS = 1e-5
SCALE = 0.15
FIRST_OLD_SLOT = 128  # the slots below it begin as NaN, and the rows write some of them


class Widths(NamedTuple):
    heads: int
    rank: int
    nope: int
    rope: int
    value: int
    k: int


TINY = Widths(heads=2, rank=256, nope=64, rope=64, value=128, k=40)
GLM = Widths(heads=8, rank=2048, nope=192, rope=64, value=256, k=2048)
DEEPSEEK = Widths(heads=16, rank=1536, nope=128, rope=64, value=128, k=2048)
FLASH = Widths(heads=8, rank=1536, nope=256, rope=0, value=256, k=2051)


class Case(NamedTuple):
    """The op's arguments."""

    raw: torch.Tensor
    weights: MlaWeights
    angles: Rope
    target: CacheTarget
    selection: torch.Tensor
    scale: float
    interleaved: bool


def random_cache(widths, fp8):
    cache = latent_cache(2 + 2 * widths.k // 64, fp8)
    if not widths.rope:
        cache = cache[..., : 528 if fp8 else 512].contiguous()
    cache[: FIRST_OLD_SLOT // 64] = 255 if fp8 else torch.nan
    return cache


def random_case(rows, widths, fp8=True, interleaved=True):
    """Each row selects the new keys of the rows up to itself. Row 1 selects nothing else, and row 2 is padding."""
    heads, rank, nope, rope, value, k = widths
    raw = torch.randn(rows, rank + 512 + rope) * (torch.rand(rows, 1) + 0.5)
    up = torch.randn(heads, nope + value, 512, dtype=BF16) * 512**-0.5
    query = random_weight(heads * (nope + rope), rank, True)
    weights = MlaWeights(torch.rand(rank) + 0.5, torch.rand(512) + 0.5, EPS, *query, up)
    angles = Rope(angle_table(500)[:, :rope].contiguous(), torch.randint(500, (rows,), dtype=I32))

    slots = 1 + torch.randperm(FIRST_OLD_SLOT - 1, dtype=I32)[:rows]
    slots[2:3] = -1
    raw[2:3] = torch.nan
    selection = FIRST_OLD_SLOT + torch.rand(rows, 2 * k // 64 * 64).topk(k).indices.int()
    selection[1:3] = -1
    for row in range(rows):
        if row != 2:
            selection[row, torch.randperm(k)[: row + 1]] = slots[: row + 1]
    target = CacheTarget(slots, random_cache(widths, fp8), 0)
    return Case(raw.to(BF16), weights, angles, target, selection, SCALE, interleaved)


def windows_case(rows, widths, contexts):
    """Requests of three rows, so that row groups mix them. A row selects k of the keys up to its own, in order."""
    case = random_case(rows, widths)
    case.selection.fill_(-1)
    case.angles.positions.zero_()
    for first, context in zip(range(3, rows, 3), cycle(contexts)):
        old_slots = FIRST_OLD_SLOT + torch.randperm(2 * widths.k // 64 * 64, dtype=I32)[:context]
        for row in range(first, min(first + 3, rows)):
            seen = torch.cat([old_slots, case.target.slots[first : row + 1]])
            selected = seen[torch.randperm(len(seen))[: widths.k].sort().values]
            case.selection[row, : len(selected)] = selected
            case.angles.positions[row] = len(seen) - 1
    case.selection[:2, 0] = case.target.slots[:2]
    return case._replace(angles=Rope(angle_table(2 * widths.k)[:, : widths.rope].contiguous(), case.angles.positions))


def normalized(x, gain):
    return x.double() * (x.double().square().mean(-1, keepdim=True) + EPS).rsqrt() * gain


def rotated(x, case):
    """x [rows, heads, rope], as complex numbers that are turned."""
    if not x.shape[-1]:
        return x
    cos, sin = case.angles.table[case.angles.positions, None].double().chunk(2, dim=-1)
    pairs = x.unflatten(-1, (-1, 2)) if case.interleaved else x.unflatten(-1, (2, -1)).mT
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * torch.complex(cos, sin))
    return (turned if case.interleaved else turned.mT).flatten(-2)


def exact_keys(case, widths):
    latent, key = case.raw[:, widths.rank :].double().split([512, widths.rope], dim=1)
    return torch.cat([normalized(latent, case.weights.latent_gain), rotated(key[:, None], case)[:, 0]], dim=1)


def exact_queries(case, widths):
    """An FP8 weight multiplies the quantized query latent."""
    weights = case.weights
    query_latent = normalized(case.raw[:, : widths.rank], weights.query_gain)
    if weights.query_scale is None:
        return query_latent @ weights.query_weight.double().T
    groups = query_latent.to(BF16).float().unflatten(1, (-1, 128))
    # In float32 a GPU multiplies by 1 / 448 instead, and that last bit decides the ties between FP8 values.
    scales = (groups.abs().amax(-1, keepdim=True).double() / 448).float()
    query_latent = ((groups / scales).to(FP8).double() * scales).flatten(1)
    return query_latent @ meaning(weights.query_weight, weights.query_scale, 128).T


def exact_values(case, widths):
    """With a key and a value for each head, from the cache as the op has left it."""
    weights = case.weights
    queries = exact_queries(case, widths)
    plain, turning = queries.unflatten(1, (widths.heads, -1)).split([widths.nope, widths.rope], dim=2)
    turned = rotated(turning, case)
    out = queries.new_zeros(len(queries), widths.heads, widths.value)
    for row, slots in enumerate(case.selection):
        latents, rotated_keys = read(case.target.cache, slots[slots >= 0]).split([512, widths.rope], dim=1)
        keys, values = (latents @ weights.up.double().mT).split([widths.nope, widths.value], dim=2)
        scores = torch.einsum("hd,hkd->hk", plain[row], keys) + turned[row] @ rotated_keys.T
        out[row] = torch.einsum("hk,hkd->hd", (scores * SCALE).softmax(-1), values)
    return out.flatten(1)


def check_written_keys(case, widths, before):
    cache = case.target.cache
    is_real = case.target.slots >= 0
    written = case.target.slots[is_real]
    stored = read(cache, written)
    keys = exact_keys(case, widths)[is_real]
    assert error(stored[:, :512], keys[:, :512]) < (0.03 if cache.dtype == torch.uint8 else 0.003)
    assert not widths.rope or error(stored[:, 512:], keys[:, 512:]) < 0.003
    changed = (cache.view(torch.uint8) != before.view(torch.uint8)).flatten(0, 1).any(1)
    assert changed.nonzero().flatten().tolist() == sorted(written.tolist())


def check(backend, case, widths):
    before = case.target.cache.clone()
    found = meaning(*fused_attention.pick(backend)(*case), 1)
    check_written_keys(case, widths, before)

    is_real = case.target.slots >= 0
    assert not found[~is_real].any()
    for row_found, row_exact in zip(found[is_real], exact_values(case, widths)[is_real], strict=True):
        assert error(row_found, row_exact) < 0.032  # the rounding to FP8 alone makes 0.026


@pytest.mark.parametrize(("fp8", "interleaved"), [(True, False), (False, True)])
def test_small_widths(backend, fp8, interleaved):
    check(backend, random_case(4, TINY, fp8, interleaved), TINY)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "widths", "fp8", "interleaved"),
    [
        *[(rows, GLM, True, True) for rows in (1, 2, 4, 7, 13, 16, 27, 64)],
        (41, GLM._replace(heads=4, k=100), True, False),
        (50, DEEPSEEK._replace(heads=8), True, False),
        (18, FLASH, True, True),
        (61, FLASH, True, True),
        (35, GLM._replace(k=hopper.MOST_K), True, True),
        (4, GLM, False, False),
        (8, GLM._replace(heads=4, k=100), False, True),
        (1, DEEPSEEK, False, True),
        (6, DEEPSEEK, True, False),
        (5, FLASH, True, True),
        (2, FLASH, False, True),
        (8, GLM._replace(k=hopper.MOST_K), True, True),
    ],
)
def test_the_published_widths(rows, widths, fp8, interleaved):
    case = random_case(rows, widths, fp8, interleaved)
    assert hopper.fits(case.raw, case.weights, widths.rope, case.target.cache, case.selection)
    check(Backend.HOPPER, case, widths)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "widths"), [(20, GLM), (62, GLM), (24, FLASH)])
def test_rows_that_share_keys(rows, widths):
    check(Backend.HOPPER, windows_case(rows, widths, contexts=[2100, 300, 3000, 0, 2046]), widths)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [16, 20, 64])
def test_a_key_of_nan_reaches_only_the_rows_that_select_it(rows):
    case = windows_case(rows, GLM, contexts=[2100])
    clean = meaning(*fused_attention.pick(Backend.HOPPER)(*case), 1)
    case.raw[5, GLM.rank :] = torch.nan  # the last row of its request, and the second of its row group
    case.selection[5, -1] = case.target.slots[5]
    found = meaning(*fused_attention.pick(Backend.HOPPER)(*case), 1)
    assert found.isnan().any(1).nonzero().flatten().tolist() == [5]
    assert error(found[6:8], clean[6:8]) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 16, 32, 64])
def test_a_graph_of_overlapping_launches_gives_the_bits_of_a_run_that_waits(rows):
    """All layers write the same slots of one cache, so a key that is read too early is another layer's."""
    case = random_case(rows, GLM)
    start = torch.randn(rows, 6144, dtype=BF16)
    gain = torch.ones(6144)
    down = random_weight(case.raw.shape[1], 6144, True)
    out = random_weight(6144, GLM.heads * GLM.value, True)

    def layers():
        share = start
        residual = start
        for _ in range(6):
            _, residual, *normed = add_rms_norm_fp8.pick(Backend.HOPPER)(share, residual, gain, EPS)
            raw = linear.pick(Backend.HOPPER)(*normed, *down, BF16)
            values = fused_attention.pick(Backend.HOPPER)(*case._replace(raw=raw))
            share = linear.pick(Backend.HOPPER)(*values, *out, BF16)
        return share

    assert_same_without_overlap(layers, replays=200)
