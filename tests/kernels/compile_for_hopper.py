"""Compiles the kernels for sm_90 at GLM-5.2's widths, without a GPU, and prints a JSON line for each.

It runs in its own process, because the interpreter and the compiler cannot share one.
"""

import json
from functools import cache

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from dsa_runtime.config import quantization
from dsa_runtime.kernels import (
    allot,
    attend,
    dense_choice,
    dense_chunk,
    draft_attention,
    embed,
    gemm,
    head_tiles,
    heads,
    hyper,
    kda,
    launch,
    logits,
    mailbox,
    moe,
    packed_gemm,
    packed_moe,
    pooled,
    prologue,
    propose,
    rowwise,
    sample,
    select,
    topk,
    transfer,
    verify,
)
from dsa_runtime.kernels import arguments as parts
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.packed_weights import PackedExperts
from dsa_runtime.weights.formats import QUANTIZED
from tests.kernels.machine_code import disassemble

BF16, FP8, F32, I32, I64, U8 = torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int32, torch.int64, torch.uint8
TRITON = Backend.TRITON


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
        if fp8:
            return parts.Operand(empty(FP8, count, width), empty(F32, count, width // 128))
        return parts.Operand(empty(BF16, count, width), None)

    def weight(*shape):
        blocks = *shape[:-2], shape[-2] // 128, shape[-1] // 128
        return (empty(FP8, *shape), empty(F32, *blocks)) if fp8 else (empty(BF16, *shape), None)

    x, table, each, pages = empty(BF16, rows, 6144), empty(F32, 64, 64), empty(I32, rows), empty(I32, 2, 16384)
    index = empty(U8, 2, 8448) if fp8 else empty(BF16, 2, 8192)
    latent = empty(U8, 2, 64, 656) if fp8 else empty(BF16, 2, 64, 576)
    ancestors, gain = None if fp8 else empty(I64, rows), empty(F32, 128)

    rowwise.rms_norm(x, empty(F32, 6144), 1e-5, backend=TRITON)
    rowwise.add_rms_norm_fp8(x, x, empty(F32, 6144), 1e-5, backend=TRITON)
    rowwise.swiglu(x, 1.0)
    rowwise.quantize(x, fp8)
    heads.absorb(empty(BF16, 1, 8, 256), empty(BF16, 8, 192, 512), table, each, fp8)
    rowwise.rope(empty(BF16, rows, 64, 64), table, each, fp8)
    gemm.linear(x, None, empty(FP8, 128, 6144), empty(F32, 1, 48), F32, backend=TRITON)
    groups, top_groups = (1, 1) if fp8 else (8, 4)
    rule = parts.RoutingRule(8, groups, top_groups, fp8, 2.5)
    routes = parts.Routes(*moe.route(x, empty(BF16, 256, 6144), empty(F32, 256), rule, 0, fp8, backend=TRITON))
    stacks = parts.ExpertWeights(*weight(8, 4096, 6144), *weight(8, 6144, 2048))
    moe.experts(operand(rows, 6144), routes, stacks, torch.inf, BF16, backend=TRITON)
    if rows == 96:
        factors = [empty(BF16, 8, *shape) for shape in ((16, 6144), (4096, 16), (8, 2048), (6144, 8))]
        moe.adapted_experts(x, factors, operand(rows, 6144), routes, stacks, torch.inf)
        heads.absorb(empty(BF16, rows, 8, 256), empty(BF16, 8, 192, 512), table, each, fp8, invariant=True)
        sample.logprob(empty(F32, rows, 154880), each)
        rowwise.sum_parts(empty(BF16, 8, 6144))

    angles = parts.Rope(table, each)
    target = parts.CacheTarget(each, index, 0)
    key_weights = parts.KeyWeights(empty(BF16, 128 + index_heads, 6144), gain, gain)
    query = parts.QueryProjection(*operand(rows, 2048), *weight(128 * index_heads, 2048))
    encoding = parts.IndexFormat(hadamard=not fp8, ue8m0=fp8)
    queries, gates = prologue.prologue(x, key_weights, angles, target, fp8, encoding, query, False, backend=TRITON)
    prologue.store_index(*operand(rows, 128), target)
    visible = parts.VisibleKeys(pages, each, each, ancestors)
    bounds = parts.Bounds(32768, min(rows, 6))
    select.select(queries, gates, index, visible, empty(F32, 2**25), bounds, 2048, backend=TRITON)
    selection = select.select_all(visible, 2048)
    topk.topk(empty(F32, 1, 2**20), each[:1], 2048, backend=TRITON)
    norm = parts.Norm(empty(F32, 512), 1e-5)
    attend.store_latent(empty(BF16, rows, 576), norm, angles, parts.CacheTarget(each, latent, 0), fp8)
    for count in (8, 128):
        attend.attend(
            empty(BF16, rows, count, 512), empty(BF16, rows, count, 64), latent, selection, 0.1, backend=TRITON
        )

    reals, counts = empty(F32, 2), empty(I64, 2)
    settings = parts.SamplingSettings(reals, counts, reals, reals, counts)
    sample.sample(empty(F32, rows, 154880), each, each, settings, counts, 21, backend=TRITON)
    propose.propose(empty(F32, rows, 154880), each, each, settings, 3, backend=TRITON)
    embed.embed(empty(BF16, 19360, 6144), each, 0)
    verify.lay_out(parts.NewRows(each, ancestors, 0, 12), parts.RequestPages(each, each, each, pages), 64)
    verified = parts.VerifiedRows(each, each, each, each, each, ancestors, 12)
    progress = parts.RequestProgress(each, each, each, each, empty(I32, 16, 65))
    verify.accept(empty(I32, rows, 21), empty(F32, rows, 21), 3, verified, progress)
    transfer.transfer(empty(I32, 16, 3), pages, [latent], [], [], [], [], empty(I64, 1, 6))
    verify.move_rows([latent], empty(I64, 1, 3), each, each, each)


def launch_for_other_engines(rows):
    """The forms that only the public ops launch: int64 indices, scales by column, plain FP8 slots and log-sum-exps."""
    each, gain, index = empty(I64, rows), empty(F32, 128), empty(U8, 2, 8448)
    by_column = empty(F32, 16, -(-rows // 4) * 4).T[:rows]
    query = parts.QueryProjection(empty(FP8, rows, 2048), by_column, empty(FP8, 4096, 2048), empty(F32, 32, 16))
    key_side = parts.KeyWeights(empty(BF16, 160, 6144), gain, gain), parts.Rope(empty(F32, 64, 64), each)
    target, encoding = parts.CacheTarget(each, index, 0), parts.IndexFormat(False, False)
    x = empty(BF16, rows, 6144)
    queries, gates = prologue.prologue(x, *key_side, target, True, encoding, query, False, backend=TRITON)
    visible = parts.VisibleKeys(empty(I32, 2, 32), each, each, None)
    select.select(queries, gates, index, visible, empty(F32, 2**20), parts.Bounds(2048, 1), 512, backend=TRITON)
    selection = select.select_all(visible, 2048)
    for count in (8, 64):
        absorbed = empty(BF16, rows, count, 512)
        inputs = absorbed, empty(BF16, rows, count, 64), empty(FP8, 2, 64, 576), selection
        attend.attend_into(*inputs, 0.1, absorbed, empty(F32, rows, count), 0.5, backend=TRITON)


def launch_dense_chunk(rows=2048):
    each, up = empty(I32, rows), empty(BF16, 8, 448, 512)
    dense_choice.choose_into((each, each, each, each), each, parts.VisiblePrefixes(each[None], each, each), each, 2048)
    dense_chunk.expand(empty(U8, 2, 64, 656), up, parts.DenseChunk(each, each, each))
    head_tiles.absorb(empty(BF16, rows, 8, 256), up[:, :192], parts.Rope(empty(F32, 64, 64), each), False, each)
    head_tiles.per_head_fp8(empty(BF16, rows, 8, 512), up[:, 192:].mT, each)


def launch_flash(rows):
    x, streams, each, reals = empty(BF16, rows, 4096), empty(BF16, rows, 4, 4096), empty(I32, rows), empty(F32, 128)
    hyper_weights = parts.HyperWeights(reals, reals, reals, reals)
    rule = parts.HyperRule(1e-5, 1e-6, 20)
    hyper.hyper_connect(x, streams, empty(F32, rows, 5, 4), hyper_weights, rule, True, backend=TRITON)

    *inputs, gate = empty(BF16, rows, 5128).split([3072, 1024, 8, 1024], dim=1)
    state = parts.KdaState(x, empty(F32, 2, 8, 128, 128))
    kda_weights = parts.KdaWeights(reals, reals, reals, reals, -5.0, 1e-5)
    chains = parts.ChainRows(each[:2], each, each, rows)
    kda.kda(parts.KdaInputs(*inputs), gate, None, state, kda_weights, chains, backend=TRITON)

    index, latent, scratch = empty(U8, 2, 2112), empty(U8, 2, 64, 528), empty(F32, 2**20)
    pooling = (
        parts.PoolWeights(reals, reals, empty(F32, 4, 128)),
        empty(F32, 2, 8, 256),
        parts.PoolRows(each, each, each, 1),
    )
    encoding = parts.IndexFormat(hadamard=True, ue8m0=True)
    query = parts.QueryProjection(x, None, empty(BF16, 4096, 4096), None)
    queries, gates = pooled.pooled_prologue(
        x, empty(BF16, 288, 4096), *pooling, index, 0, encoding, query, False, backend=TRITON
    )
    visible = parts.VisiblePrefixes(each[None], each, each)
    selection = select.select_pooled(
        queries, gates, index, visible, scratch, parts.Bounds(32768, 1), 2048, 4, backend=TRITON
    )
    no_rope = parts.Rope(empty(F32, 1, 0), each)
    attend.store_latent(x, parts.Norm(empty(F32, 512), 1e-5), no_rope, parts.CacheTarget(each, latent, 0), True)
    attend.attend(empty(BF16, rows, 8, 512), empty(BF16, rows, 8, 0), latent, selection, 0.1, backend=TRITON)


def launch_drafter(heads, key_heads, dim, max_seq_len):
    each, reals = empty(I32, 4), empty(F32, dim)
    queries, key_values = empty(BF16, 28, heads * dim), empty(BF16, 28, 2 * key_heads * dim)
    rotation = parts.HeadRotation(1e-6, reals, 1.0)
    cache = parts.DraftCache(empty(BF16, 2, 64, 2 * key_heads * dim), each[None])
    draft_attention.store_context(key_values, reals, rotation, cache, each, each, each)
    blocks = parts.DraftBlocks(each, each, max_seq_len)
    draft_attention.attend_block(queries, key_values, reals, reals, rotation, cache, blocks, 2048, max_seq_len > 128)
    allot.allot(empty(F32, 4, 7), 12, 0, parts.RowFields(each, each, each, each, each))


def launch_packed(key, rows):
    """A rank of eight's experts, and a dense matrix."""
    weight_format = QUANTIZED[key]

    def weight(*stack, shape):
        fields = [empty(field.device_type or BF16, *stack, *field.shape(shape)) for field in weight_format.on_device]
        return weight_format.op_arguments(fields)[0]

    x = empty(BF16, rows, 6144)
    if rows > 1024:
        packed_gemm.packed_linear(x, None, weight(shape=(3072, 6144)), BF16)
        return
    stacks = PackedExperts(*weight(256, shape=(512, 6144)), *weight(256, shape=(6144, 256)))
    routes = parts.Routes(empty(I32, rows, 8), empty(F32, rows, 8))
    packed_moe.packed_experts(parts.Operand(x, None), routes, stacks, torch.inf, BF16, backend=Backend.TRITON)


@cache
def describe(kernel):
    print(json.dumps({"name": kernel.name, "shared": kernel.metadata.shared, "sass": disassemble(kernel.kernel)}))


def launch_logits_stage(rows=4, entries=3, vocab=154880):
    by_entry, by_row = torch.empty(entries, dtype=I32), torch.empty(rows, dtype=I32)
    by_token = (torch.empty(entries, vocab, dtype=dtype) for dtype in (F32, I32, torch.int8))
    tables = logits.LogitsTables(by_entry, *by_token, *torch.empty(3, entries), by_entry)
    for masks in (None, torch.empty(rows, vocab // 32, dtype=I32)):
        logits.process_logits(torch.empty(rows, vocab), by_row, by_row, by_row[:, None], tables, masks)
    ticket, signals = torch.empty(1, dtype=I64), torch.empty(mailbox.SIGNALS, dtype=I64)
    mailbox.ask_host(by_row, ticket, by_row, signals)
    mailbox.await_host(ticket, signals, by_row, 10_000)


if __name__ == "__main__":
    compile_instead_of_launching(describe)
    launch_everything(rows=1, fp8=True)
    launch_everything(rows=96, fp8=True, index_heads=64)
    launch_everything(rows=600, fp8=False)
    launch_for_other_engines(rows=70)
    launch_dense_chunk()
    launch_flash(rows=6)
    launch_logits_stage()
    launch_packed(quantization.MODELOPT_NVFP4, rows=1)
    launch_packed(quantization.MODELOPT_NVFP4, rows=4096)
    launch_packed(quantization.QUARK_MXFP4, rows=4096)
    launch_packed(quantization.compressed_int4(128, symmetric=False), rows=16)
    launch_packed(quantization.CHANNEL_FP8, rows=4096)
    launch_drafter(heads=64, key_heads=8, dim=128, max_seq_len=8192)
    launch_drafter(heads=4, key_heads=2, dim=64, max_seq_len=128)
