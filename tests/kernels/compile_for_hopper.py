"""Compiles the kernels for sm_90 at GLM-5.2's widths, without a GPU, and prints a JSON line for each.

It runs in its own process, because the interpreter and the compiler cannot share one.
"""

import json
import subprocess
import tempfile
from functools import cache

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from dsa_runtime.kernels import (
    allot,
    attend,
    block,
    gemm,
    heads,
    hyper,
    kda,
    launch,
    moe,
    pooled,
    prologue,
    rowwise,
    sample,
    select,
    topk,
    transfer,
    window,
)

BF16, FP8, F32, I32, I64, U8 = torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int32, torch.int64, torch.uint8


class Hopper:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(report):
    run = JITFunction.run
    driver.set_active(Hopper())
    launch.has_dependent_launch = lambda device: True
    JITFunction.run = lambda self, *args, **options: report(run(self, *args, **options | {"warmup": True}))


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype)


def launch_everything(rows, fp8, index_heads=32):
    """`fp8` also switches every other option, so that a few calls cover both sides of each compile-time branch."""

    def operand(count, width):
        return (empty(FP8, count, width), empty(F32, count, width // 128)) if fp8 else (empty(BF16, count, width), None)

    def weight(*shape):
        blocks = *shape[:-2], shape[-2] // 128, shape[-1] // 128
        return (empty(FP8, *shape), empty(F32, *blocks)) if fp8 else (empty(BF16, *shape), None)

    x, table, each, pages = empty(BF16, rows, 6144), empty(F32, 64, 64), empty(I32, rows), empty(I32, 2, 16384)
    index, latent = (
        (empty(U8, 2, 8448), empty(U8, 2, 64, 656)) if fp8 else (empty(BF16, 2, 8192), empty(BF16, 2, 64, 576))
    )
    ancestors, gain = None if fp8 else empty(I64, rows), empty(F32, 128)

    rowwise.rms_norm(x, empty(F32, 6144), 1e-5)
    rowwise.add_rms_norm_fp8(x, x, empty(F32, 6144), 1e-5)
    rowwise.swiglu(x, 1.0)
    rowwise.quantize(x, fp8)
    heads.absorb(empty(BF16, 1, 8, 256), empty(BF16, 8, 192, 512), table, each, fp8)
    rowwise.rope(empty(BF16, rows, 64, 64), table, each, fp8)
    gemm.linear(x, None, empty(FP8, 128, 6144), empty(F32, 1, 48), F32)
    chosen, weights = moe.route(
        x, empty(BF16, 256, 6144), empty(F32, 256), 8, *((1, 1) if fp8 else (8, 4)), fp8, 2.5, 0, fp8
    )
    moe.experts(*operand(rows, 6144), chosen, weights, *weight(8, 4096, 6144), *weight(8, 6144, 2048), torch.inf, BF16)
    if rows == 96:
        factors = [empty(BF16, 8, *shape) for shape in ((16, 6144), (4096, 16), (8, 2048), (6144, 8))]
        stacks = *weight(8, 4096, 6144), *weight(8, 6144, 2048)
        moe.adapted_experts(x, factors, *operand(rows, 6144), chosen, weights, *stacks, torch.inf)
        heads.absorb(empty(BF16, rows, 8, 256), empty(BF16, 8, 192, 512), table, each, fp8, invariant=True)
        sample.logprob(empty(F32, rows, 154880), each)
        rowwise.sum_parts(empty(BF16, 8, 6144))
    keys = x, empty(BF16, 128 + index_heads, 6144), gain, gain, table, each, each, index, 0, fp8, not fp8, fp8
    queries, gates = prologue.prologue(*keys, *operand(rows, 2048), *weight(128 * index_heads, 2048), False)
    prologue.store_index(*operand(rows, 128), each, index, 0)
    select.select(queries, gates, index, pages, each, each, ancestors, empty(F32, 2**25), 32768, min(rows, 6), 2048)
    selection = select.select_all(pages, each, each, ancestors, 2048)
    topk.topk(empty(F32, 1, 2**20), each[:1], 2048)
    attend.store_latent(empty(BF16, rows, 576), empty(F32, 512), 1e-5, table, each, each, latent, 0, fp8)
    for count in (8, 128):
        attend.attend(empty(BF16, rows, count, 512), empty(BF16, rows, count, 64), latent, selection, 0.1)
    reals, counts = empty(F32, 2), empty(I64, 2)
    sample.sample(empty(F32, rows, 154880), each, each, reals, counts, reals, reals, counts, counts, 21)
    sample.propose(empty(F32, rows, 154880), each, each, reals, counts, reals, reals, counts, 3)
    window.lay_out(each, ancestors, 0, 12, each, each, each, pages, 64)
    samples = empty(I32, rows, 21), empty(F32, rows, 21)
    window.accept(*samples, 3, *[each] * 5, ancestors, 12, *[each] * 4, empty(I32, 16, 65))
    transfer.transfer(empty(I32, 16, 3), pages, [latent], [], [], [], [], empty(I64, 1, 6))
    window.move_rows([latent], empty(I64, 1, 3), each, each, each)


def launch_flash(rows):
    x, streams, each, reals = empty(BF16, rows, 4096), empty(BF16, rows, 4, 4096), empty(I32, rows), empty(F32, 128)
    hyper.hyper_connect(x, streams, empty(F32, rows, 5, 4), *[reals] * 4, 1e-5, 1e-6, 20, True)
    *inputs, gate = empty(BF16, rows, 5128).split([3072, 1024, 8, 1024], dim=1)
    kda.kda(*inputs, gate, None, x, empty(F32, 2, 8, 128, 128), *[reals] * 4, -5.0, 1e-5, each[:2], each, each, rows)
    index, latent, scratch = empty(U8, 2, 2112), empty(U8, 2, 64, 528), empty(F32, 2**20)
    keys = x, empty(BF16, 288, 4096), reals, reals, empty(F32, 4, 128), empty(F32, 2, 8, 256), each, each, each, 1
    queries, gates = pooled.pooled_prologue(*keys, index, 0, True, True, x, None, empty(BF16, 4096, 4096), None, False)
    selection = select.select_pooled(queries, gates, index, each[None], each, each, scratch, 32768, 1, 2048, 4)
    attend.store_latent(x, empty(F32, 512), 1e-5, empty(F32, 1, 0), each, each, latent, 0, True)
    attend.attend(empty(BF16, rows, 8, 512), empty(BF16, rows, 8, 0), latent, selection, 0.1)


def launch_drafter(heads, key_heads, dim, context):
    each, reals, pool = empty(I32, 4), empty(F32, dim), empty(BF16, 2, 64, 2 * key_heads * dim)
    own = empty(BF16, 28, heads * dim), empty(BF16, 28, 2 * key_heads * dim)
    block.store_context(own[1], reals, 1e-6, reals, 1.0, pool, each[None], each, each, each)
    block.attend_block(*own, reals, reals, 1e-6, reals, 1.0, pool, each[None], each, each, context, 2048, context > 128)
    allot.allot(empty(F32, 4, 7), 12, 0, *[each] * 5)


@cache
def describe(kernel):
    sass = ""
    if "wgmma" in kernel.asm["ptx"]:  # only those are searched, and disassembling is slow
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.kernel)
            file.flush()
            sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared, "sass": sass}))


if __name__ == "__main__":
    compile_instead_of_launching(describe)
    launch_everything(rows=1, fp8=True)
    launch_everything(rows=96, fp8=True, index_heads=64)
    launch_everything(rows=600, fp8=False)
    launch_flash(rows=6)
    launch_drafter(heads=64, key_heads=8, dim=128, context=8192)
    launch_drafter(heads=4, key_heads=2, dim=64, context=128)
