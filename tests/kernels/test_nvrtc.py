"""The CUDA kernels compile, as their launchers would have them, without a GPU."""

from importlib.resources import files

import pytest
import torch

from dsa_runtime.kernels import arguments as parts
from dsa_runtime.kernels.hopper import (
    all_reduce,
    attend,
    attend_dense,
    bf16_linear,
    cluster_linear,
    cutoff,
    experts,
    fused_attention,
    fused_moe,
    hyper,
    kda,
    norm,
    nvrtc,
    packed_experts,
    packed_thin,
    paired_linear,
    prologue,
    route,
    select,
    thin,
    unquantized_attention,
)
from dsa_runtime.kernels.launch import MAX_SHARED
from dsa_runtime.kernels.packed_weights import PackedExperts
from tests.kernels.machine_code import disassemble, launch_order_faults
from tests.tensors import BF16, FP8, I32


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_fused_attention(rows, rank, nope, rope, fp8):
    each = empty(rows, dtype=I32)
    weights = parts.MlaWeights(empty(rank), each, 1.0, empty(8 * (nope + rope), rank), each, empty(8, nope + 256, 512))
    target = parts.CacheTarget(each, empty(1, dtype=torch.uint8 if fp8 else BF16), 0)
    selection = empty(rows, fused_attention.MOST_K, dtype=I32)
    angles = parts.Rope(empty(1, rope), each)
    raw = empty(rows, rank + 512 + rope, dtype=BF16)
    fused_attention.fused_attention(raw, weights, angles, target, selection, 1.0, interleaved=fp8)


def launch_unquantized_attention(rows, rank, nope, rope, fp8):
    each = empty(rows, dtype=I32)
    up = empty(8, nope + 256, 512)
    weights = parts.MlaWeights(empty(rank), each, 1.0, empty(8 * (nope + rope), rank), None, up)
    target = parts.CacheTarget(each, empty(1, dtype=torch.uint8 if fp8 else BF16), 0)
    angles = parts.Rope(empty(1, rope), each)
    selection = empty(rows, 2048, dtype=I32)
    unquantized_attention.unquantized_attention(empty(rows, 1), weights, angles, target, selection, 1.0, fp8)


def launch_packed(encoding, group, has_zero_points, has_shared, tiling):
    def stack(outputs, inputs):
        scales = empty(256, outputs, inputs // group)
        return empty(256, outputs, inputs // 8), scales, scales if has_zero_points else None, None, encoding

    shared = [empty(512, 6144, dtype=BF16), empty(6144, 256, dtype=BF16)] if has_shared else []
    stacks = PackedExperts(*stack(512, 6144), *stack(6144, 256), *shared)
    packed_thin.experts(empty(1, 6144), parts.Routes(empty(1, 9), None), stacks, 1.0)
    packed_experts.expert_outputs(empty(16, 6144), empty(16, 9), stacks, 1.0, tiling)


def launch_everything():
    """Between them, the calls take both sides of every compile-time branch."""
    for rows, heads, dtype in ((1, 8, torch.uint8), (200, 16, BF16), (48, 64, torch.uint8), (96, 64, BF16)):
        rotated = empty(rows, heads, 0 if rows in (200, 48) else 64)
        queries = empty(rows, heads, 512)
        log_sums = None if rows in (200, 96) else empty(rows, heads)
        call = attend.Call(queries, rotated, empty(1, dtype=dtype), 1.0, queries, log_sums)
        attend.attend(call, empty(rows, 8192), rows)
        for group_rows in {8: (4, 8), 16: (4,)}.get(heads, ()):
            unions = parts.Unions(empty(1, 64), empty(1), group_rows)
            attend.unite(empty(rows, 8192), heads, 0.5, unions)
            attend.attend_in_groups(call, empty(rows, 8192), unions)
    chunk = parts.DenseChunk(empty(3), empty(256), empty(2048, 512))
    attend_dense.fill_masks(chunk, empty(2048, 2048), empty(1))
    queries = empty(2048, 8, 256, dtype=BF16)
    attend_dense.attend(queries, queries, queries, chunk, 1.0, queries, empty(2048, 16))
    for case in ((1, 1536, 256, 0, True), (8, 2048, 192, 64, True), (8, 1536, 128, 64, False)):
        launch_fused_attention(*case)
    launch_fused_attention(64, 2048, 192, 64, True)
    for rows, heads, width, pool in ((6, 32, 32768, 4), (600, 64, 2**21, 1)):
        each = empty(rows, dtype=torch.int64 if pool == 4 else I32)
        table = empty(1, 1)
        visible = parts.VisibleKeys(table, each, each, None)
        select.score(empty(rows, width), empty(rows, heads, 128, dtype=FP8), each, each, visible, rows, pool)
    for rows, width, pool, dtype in ((6, 2**21, 1, I32), (600, 32768, 4, torch.int64)):
        select.topk_into(empty(rows, 2048), empty(rows, width), empty(rows, dtype=dtype), None, None, None, pool)
    for outputs, inputs in ((2624, 6144), (6144, 2048)):
        paired_linear.linear(empty(404, inputs), each, empty(outputs, inputs), each)
    settings = parts.SamplingSettings(each, each, each, each, each)
    cutoff.cutoffs_into(each, empty(64, 8 * cutoff.LARGEST_SHARE), table, each, settings)
    norm.norm(empty(1, 6144), None, each, 1.0)
    for ranks, width in ((2, 256), (8, 8192)):
        all_reduce.AllReduceKernel(0, [0] * ranks, width, each.device, 1.0)(empty(1, width), each)
    hyper_weights = parts.HyperWeights(each, each, each, each)
    hyper.hyper_connect(empty(1, 4096), each, each, hyper_weights, parts.HyperRule(1.0, 1.0, 1), each)

    inputs = parts.KdaInputs(table, table, table)
    kda_weights = parts.KdaWeights(table, table, table, table, 1.0, 1.0)
    for rows, records, max_query_len in ((each[:2], None, 1), (each, None, 1), (each, each, 6)):
        chains = parts.ChainRows(rows, rows, rows, max_query_len)
        kda.kda(inputs, table, records, parts.KdaState(table, table), kda_weights, chains)
    kda.replay(table, table, 1.0, chains)

    operand = parts.Operand(empty(1, 6144), each)
    thin.linear(*operand, empty(2624, 6144), each)
    stacks = parts.ExpertWeights(each, each, empty(257, 6144, 256), each)
    thin.experts(operand, parts.Routes(empty(1, 9), each), stacks, 1.0)
    stacks = parts.ExpertWeights(empty(257, 512, 6144, dtype=FP8), each, empty(257, 6144, 256), each)
    experts.expert_outputs(operand, empty(1, 9), stacks, 1.0)
    for rows, groups, hidden in ((1, 1, 4096), (8, 8, 7168)):
        router = parts.Router(empty(256, hidden), each)
        rule = parts.RoutingRule(8, groups, min(groups, 4), groups > 1, 1.0)
        fused_moe.fused_moe(empty(rows, hidden), router, rule, operand, stacks, 1.0, each)
        route.route_into(parts.Routes(empty(rows, 9), each), empty(16, rows, 256), each, rule, 0)
    for rows, outputs, inputs in ((16, 2624, 6144), (128, 2624, 6144), (256, 6144, 2048), (100, 7168, 16384)):
        cluster_linear.linear(empty(rows, inputs), each, empty(outputs, inputs), each)
    for case in ((1, 1536, 256, 0, True), (64, 2048, 192, 64, True), (32, 1536, 128, 64, False)):
        launch_unquantized_attention(*case)
    for rows in (1, 32):
        bf16_linear.linear(empty(rows, 6144, dtype=BF16), empty(2624, 6144, dtype=BF16))
    launch_packed("nvfp4", 16, has_zero_points=False, has_shared=True, tiling=packed_experts.FEW)
    launch_packed("mxfp4", 32, has_zero_points=False, has_shared=False, tiling=packed_experts.PREFILL)
    launch_packed("int4", 32, has_zero_points=True, has_shared=False, tiling=packed_experts.DECODE)

    key_gates, _ = prologue.project(empty(32, 6144), empty(160, 6144))
    by_column = parts.QueryProjection(empty(6, 2048), empty(16, 8).T[:6], empty(4096, 2048), each)
    prologue.project(empty(6, 6144), empty(160, 6144), by_column)
    for on, cache in ((True, empty(1, dtype=torch.uint8)), (False, empty(1, dtype=BF16))):
        indices = empty(32, dtype=torch.int64 if on else I32)
        key_side = key_gates, parts.KeyWeights(each, each, each), parts.Rope(each, indices)
        target = parts.CacheTarget(indices, cache, 0)
        query_side = prologue.QuerySide(each, each, each)
        prologue.finish(*key_side, target, query_side, on, INTERLEAVED=on, HADAMARD=not on, UE8M0=on)


def test_every_kernel_compiles_and_fits_and_waits_in_time(monkeypatch):
    launches = []

    def record(kernel, blocks, threads, arguments, extra=0, cluster=1):
        launches.append((kernel, extra))

    monkeypatch.setattr(nvrtc.Kernel, "__call__", record)
    launch_everything()
    sources = {path.name for path in files(nvrtc.__package__).iterdir() if path.name.endswith(".cu")}
    assert {f"{kernel.name}.cu" for kernel, _ in launches} == sources
    for kernel, extra in dict.fromkeys(launches):
        compiled = nvrtc.compile_kernel(kernel)
        assert 0 < compiled.shared <= MAX_SHARED - extra, kernel
        assert "serialized" not in compiled.report and "warning" not in compiled.report, compiled.report
        sass = disassemble(compiled.cubin)
        assert not launch_order_faults(sass, f"{kernel.name}_kernel", f"{kernel.name}.cu"), kernel


def test_a_compile_error_carries_the_compilers_words():
    with pytest.raises(RuntimeError, match='identifier "OCTETS" is undefined'):
        nvrtc.compile_kernel(nvrtc.kernel("project"))
