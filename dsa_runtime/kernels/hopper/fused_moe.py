"""Launches `fused_moe.cu`."""

import torch
from torch import Tensor

from dsa_runtime.kernels.arguments import ExpertWeights, Operand, Router, RoutingRule
from dsa_runtime.kernels.hopper.nvrtc import kernel
from dsa_runtime.kernels.hopper.route import fits_rule, rule_constants
from dsa_runtime.kernels.launch import multiprocessors
from dsa_runtime.memory.paging import cdiv

BLOCKS = 128
WIDTH = 2 * BLOCKS  # of an expert: each block has two of its activations
WARP_INPUTS = 512  # of each row, for a warp that multiplies
HIDDEN_SIZES = 4096, 5120, 6144, 7168
MAX_ROWS = 8
SLOTS = 8
BYTES_IN_FLIGHT = 48 * 1024  # to one block
PATIENT = 4  # experts; see moe_down.cuh
PREFETCHED = 2  # experts; see moe_router.cuh
HEADER_WORDS = 32  # of the exchange


def exchange_words(experts: int, top_k: int) -> int:
    """The size of `Exchange` in moe_exchange.cuh."""
    return HEADER_WORDS + 2 * MAX_ROWS * (experts + (top_k + 1) * BLOCKS)


def fits_layer(router: Router, rule: RoutingRule, stacks: ExpertWeights) -> bool:
    """Whether the kernel has the layer's shapes. The stacks must hold every routed expert, and then the shared one."""
    if stacks.gate_up_scale is None or stacks.down_scale is None or router.weight.dtype != torch.bfloat16:
        return False
    experts = len(router.weight)
    count, hidden, width = stacks.down.shape
    shaped = count == experts + 1 and hidden in HIDDEN_SIZES and width == WIDTH
    return shaped and fits_rule(experts, rule) and multiprocessors(router.weight.device) >= BLOCKS


def fused_moe(
    plain: Tensor,
    router: Router,
    rule: RoutingRule,
    operand: Operand,
    stacks: ExpertWeights,
    limit: float,
    exchange: Tensor,
) -> Tensor:
    rows, hidden = plain.shape
    routing = rule_constants(len(router.weight), rule)
    warps = hidden // WARP_INPUTS
    in_flight = cdiv(BYTES_IN_FLIGHT, 2 * hidden)  # slices
    tuning = {"SLOTS": SLOTS, "IN_FLIGHT": in_flight, "PREFETCHED": PREFETCHED, "PATIENT": PATIENT}
    launch = kernel("fused_moe", **routing, **tuning, HIDDEN=hidden)
    out = torch.empty_like(plain)
    arguments = plain, *router, *operand, *stacks, exchange, out, rows, float(rule.scale), float(limit)
    launch(BLOCKS, 32 * (warps + 2), arguments)  # one more warp loads, and one sends
    return out
