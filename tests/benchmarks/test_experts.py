"""One layer of FP8 experts on a GLM-5.2 rank of eight: the CUDA kernels beside the Triton ones."""

from functools import cache

import pytest
import torch

from dsa_runtime.kernels.arguments import ExpertWeights, Operand, Router, Routes, RoutingRule
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.hopper.fused_moe import exchange_words
from dsa_runtime.ops.moe import experts, fused_moe, route
from dsa_runtime.ops.rowwise import quantize, rms_norm_fp8
from tests.benchmarks.timing import median_seconds
from tests.tensors import BF16, random_weight

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device")]

ROUTED = 256
CHOICES = 8
HIDDEN = 6144
WIDTH = 256
EXPERT_BYTES = 3 * HIDDEN * WIDTH


@cache
def stacks():
    """The routed experts, then the shared one."""

    def stack(outputs, inputs):
        matrices = [random_weight(outputs, inputs, fp8=True) for _ in range(ROUTED + 1)]
        return map(torch.stack, zip(*matrices, strict=True))

    return ExpertWeights(*stack(2 * WIDTH, HIDDEN), *stack(HIDDEN, WIDTH))


def balanced_routes(rows):
    routed = torch.rand(rows, ROUTED).topk(CHOICES).indices.int()
    chosen = torch.nn.functional.pad(routed, (0, 1), value=ROUTED)
    return Routes(chosen, torch.rand(chosen.shape))


@pytest.mark.parametrize("rows", [4, 16, 64, 256, 520, 4096])
def test_one_layer(tabulate, rows):
    operand = Operand(*quantize.reference(torch.randn(rows, HIDDEN, dtype=BF16), False))
    routings = [balanced_routes(rows) for _ in range(8 if rows <= 16 else 2)]  # so that L2 is cold, as in a real step

    def microseconds(backend):
        layer = experts.pick(backend)
        seconds = median_seconds(lambda: [layer(operand, routes, stacks(), torch.inf, BF16) for routes in routings])
        return seconds / len(routings) * 1e6

    cuda = microseconds(Backend.HOPPER)
    triton = microseconds(Backend.TRITON)
    touched = sum(len(routes.chosen.unique()) for routes in routings) / len(routings)
    row = {"Rows": rows, "CUDA, µs": f"{cuda:.1f}", "Triton, µs": f"{triton:.1f}"}
    row["Weights read by CUDA, TB/s"] = f"{touched * EXPERT_BYTES / cuda / 1e6:.2f}"
    tabulate("The experts of one layer on a rank of eight, with balanced routing", row)


@pytest.mark.parametrize("rows", [1, 2, 4, 8])
def test_a_whole_layer_on_few_rows(tabulate, rows):
    x = torch.randn(rows, HIDDEN, dtype=BF16)
    gain = torch.ones(HIDDEN)
    rule = RoutingRule(CHOICES, 1, 1, True, 2.5)
    routers = [Router(random_weight(ROUTED, HIDDEN, fp8=False)[0], torch.zeros(ROUTED)) for _ in range(32)]
    exchange = torch.zeros(exchange_words(ROUTED, CHOICES), dtype=torch.int32)

    def one_kernel(router, plain, operand):
        fused_moe.pick(Backend.HOPPER)(plain, router, rule, operand, stacks(), torch.inf, exchange)

    def four_kernels(router, plain, operand):
        routes = Routes(*route.pick(Backend.HOPPER)(plain, *router, rule, 0, True))
        experts.pick(Backend.HOPPER)(operand, routes, stacks(), torch.inf, BF16)

    def microseconds(layer):
        """Each layer follows a norm, as in a model."""

        def layers():
            for router in routers:
                plain, *operand = rms_norm_fp8.pick(Backend.HOPPER)(x, gain, 1e-6)
                layer(router, plain, Operand(*operand))

        return median_seconds(layers) / len(routers) * 1e6

    norm = microseconds(lambda *_: None)
    row = {"Rows": rows, "One kernel, µs": f"{microseconds(one_kernel) - norm:.1f}"}
    row["Four kernels, µs"] = f"{microseconds(four_kernels) - norm:.1f}"
    tabulate("A whole layer of experts on a rank of eight, with its router", row)
