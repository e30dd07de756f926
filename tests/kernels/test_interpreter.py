"""The mended interpreter rounds, multiplies and loops as the GPU does. On a GPU this checks the GPU."""

import torch
import triton
import triton.language as tl

from tests.tensors import BF16, FP8, error, same_bits


@triton.jit
def probe(x, narrow, fp8, product, repeats):
    at = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    value = tl.load(x + at)
    tl.store(narrow + at, value.to(tl.bfloat16))
    tl.store(fp8 + at, value.to(tl.float8e4nv))
    total = tl.zeros((32, 32), tl.float32)
    for _ in range(repeats):
        total = tl.dot(value.to(tl.bfloat16), value.to(tl.bfloat16), total)
    tl.store(product + at, total)


def test_casts_dot_and_loop(on_device):
    x = (torch.randn(32, 32) * 100).clamp(-448, 448)
    x[0, 0] = 127
    narrow, fp8, product = torch.empty_like(x, dtype=BF16), torch.empty_like(x, dtype=FP8), torch.empty_like(x)
    probe[(1,)](x, narrow, fp8, product, 3)
    assert same_bits(narrow, x.to(BF16))
    assert same_bits(fp8, x.to(FP8))
    assert error(product, 3 * narrow.double() @ narrow.double()) < 1e-5
