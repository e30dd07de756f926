"""NVFP4 at GLM-5.2's widths: one expert layer beside our FP8 and SGLang's Marlin."""

from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from dsa_runtime.kernels.arguments import ExpertWeights, Operand, Routes
from dsa_runtime.kernels.packed_weights import PackedExperts
from dsa_runtime.ops.moe import experts
from dsa_runtime.ops.packed import packed_experts
from dsa_runtime.ops.rowwise import quantize
from tests.benchmarks.timing import ceilings, median_seconds
from tests.quantized.raw import packed_stack, random_raw
from tests.releases import find, releases, using
from tests.tensors import BF16, error, random_weight, tuned_backend

pytestmark = pytest.mark.gpu

EXPERTS = 256
CHOICES = 8
HIDDEN = 6144
WIDTH = 256  # on a rank of eight
ROUTINGS = 16  # in one graph. They choose different experts, so L2 is cold as in a real step
TARGETS = {1: 1.2, 4: 1.2, 16: 1.2, 64: 1.2, 256: 1.2, 4096: 1.0}  # Marlin's time over ours, by rows


@cache
def raw_layer():
    """Gate and up share a global scale here, because Marlin keeps only one."""
    gate_ups = [random_raw("nvfp4", 2 * WIDTH, HIDDEN) for _ in range(EXPERTS)]
    downs = [random_raw("nvfp4", HIDDEN, WIDTH) for _ in range(EXPERTS)]
    return gate_ups, downs


@cache
def packed_layer():
    gate_ups, downs = raw_layer()
    gate_up = packed_stack([[raw] for raw in gate_ups], HIDDEN)
    down = packed_stack([[raw] for raw in downs], WIDTH)
    return PackedExperts(*gate_up, *down)


def our_nvfp4():
    op = packed_experts.pick(tuned_backend())
    return lambda x, routes: op(Operand(x, None), routes, packed_layer(), torch.inf, BF16)


def microseconds_with_shared(x, routings):
    """With a BF16 shared expert, as in NVIDIA's checkpoint. Each routing has its own, or it would stay in L2."""
    op = packed_experts.pick(tuned_backend())
    calls = []
    for routes in routings:
        gate_up, _ = random_weight(2 * WIDTH, HIDDEN, fp8=False)
        down, _ = random_weight(HIDDEN, WIDTH, fp8=False)
        stacks = packed_layer()._replace(shared_gate_up=gate_up, shared_down=down)
        with_shared = Routes(F.pad(routes.chosen, (0, 1), value=EXPERTS), F.pad(routes.weights, (0, 1), value=1))
        calls.append((Operand(x, None), with_shared, stacks, torch.inf, BF16))
    return median_seconds(lambda: [op(*call) for call in calls]) / len(calls) * 1e6


def our_fp8(x):
    """For `x` alone, whose quantization is not timed, since a norm does it."""

    def stack(outputs, inputs):
        return map(torch.stack, zip(*(random_weight(outputs, inputs, fp8=True) for _ in range(EXPERTS)), strict=True))

    stacks = ExpertWeights(*stack(2 * WIDTH, HIDDEN), *stack(HIDDEN, WIDTH))
    operand = Operand(*quantize.reference(x, False))
    op = experts.pick(tuned_backend())
    return lambda x, routes: op(operand, routes, stacks, torch.inf, BF16)


@cache
def marlin(release):
    """SGLang's whole layer, as its NVFP4 method calls it: sorting the rows, both products, SwiGLU and the sum.

    `release` must be the one in use.
    """
    layers = "sglang.srt.layers"
    prepare = find("SGLang's Marlin", f"{layers}.quantization.marlin_utils_fp4:prepare_moe_nvfp4_layer_for_marlin")
    run = find("SGLang's Marlin", f"{layers}.moe.fused_moe_triton.fused_marlin_moe:fused_marlin_moe")
    layer = SimpleNamespace(
        quant_config=SimpleNamespace(group_size=16),
        moe_runner_config=SimpleNamespace(is_gated=True),
        intermediate_size_per_partition=WIDTH,
        params_dtype=BF16,
    )
    for name, raws in zip(("w13", "w2"), raw_layer(), strict=True):
        values, scales, global_scales = map(torch.stack, zip(*(raw.tensors for raw in raws), strict=True))
        setattr(layer, f"{name}_weight", values)
        setattr(layer, f"{name}_weight_scale", scales)
        setattr(layer, f"{name}_weight_scale_2", global_scales.flatten())
    prepare(layer)
    weights = layer.w13_weight, layer.w2_weight, layer.w13_weight_scale, layer.w2_weight_scale
    options = {"w1_global_scale": layer.w13_weight_scale_2, "w2_global_scale": layer.w2_weight_scale_2}
    options |= {"workspace": layer.workspace, "num_bits": 4}
    return lambda x, routes: run(x, *weights, routes.weights, routes.weights, routes.chosen, **options)


def floor_microseconds(routings):
    touched = sum(len(routes.chosen.unique()) for routes in routings) / len(routings)
    values = 3 * HIDDEN * WIDTH
    return ceilings().microseconds(touched * values * 4.5 / 8, bf16=2 * routings[0].chosen.numel() * values)


def workload(rows):
    """Balanced routing."""
    x = torch.randn(rows, HIDDEN, dtype=BF16)
    chosen = [torch.rand(rows, EXPERTS).topk(CHOICES).indices.int() for _ in range(ROUTINGS)]
    return x, [Routes(each, torch.rand(rows, CHOICES)) for each in chosen]


def microseconds(layer, x, routings):
    return median_seconds(lambda: [layer(x, routes) for routes in routings]) / len(routings) * 1e6


@pytest.mark.parametrize("rows", TARGETS)
def test_one_expert_layer_beside_fp8(on_device, tabulate, rows):
    x, routings = workload(rows)
    row = {"Rows": rows, "NVFP4": f"{microseconds(our_nvfp4(), x, routings):.1f}"}
    row |= {"Floor": f"{floor_microseconds(routings):.1f}", "FP8": f"{microseconds(our_fp8(x), x, routings):.1f}"}
    row["NVFP4 and a BF16 shared expert"] = f"{microseconds_with_shared(x, routings):.1f}"
    tabulate("The routed experts of one layer on a rank of eight, in microseconds", row)


@pytest.mark.parametrize("release", releases())
@pytest.mark.parametrize("rows", TARGETS)
def test_one_expert_layer_beside_marlin(on_device, tabulate, rows, release):
    x, routings = workload(rows)
    ours = our_nvfp4()
    with using(release):
        theirs = marlin(release)
        assert error(theirs(x, routings[0]), ours(x, routings[0])) < 0.02
        their_time = microseconds(theirs, x, routings)
    our_time = microseconds(ours, x, routings)
    row = {"Rows": rows, "Ours": f"{our_time:.1f}", "Marlin": f"{their_time:.1f}"}
    row |= {"Ratio": f"{their_time / our_time:.2f}", "Target": TARGETS[rows]}
    tabulate(f"NVFP4 experts beside {release}, in microseconds", row)
