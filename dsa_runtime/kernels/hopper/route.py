"""Launches `route.cu`, and gives the constants of `routing.cuh`."""

from torch import Tensor

from dsa_runtime.kernels.arguments import Routes, RoutingRule
from dsa_runtime.kernels.hopper.nvrtc import kernel

LANES = 32
MAX_EXPERTS = 512
MAX_TOP_K = 8
MAX_ROWS = 256  # beyond, Triton's one warp for each row is faster
MAX_SPLITS = 16


def fits_rule(experts: int, rule: RoutingRule) -> bool:
    """Whether `routing.cuh` can apply a rule. If groups count, each must have one expert in each lane."""
    has_known_groups = rule.top_groups == rule.groups or experts == LANES * rule.groups
    return has_known_groups and experts % LANES == 0 and experts <= MAX_EXPERTS and rule.k <= MAX_TOP_K


def rule_constants(experts: int, rule: RoutingRule) -> dict[str, int]:
    top_groups = rule.top_groups if rule.top_groups < rule.groups else experts // LANES
    return {"EXPERTS": experts, "TOP_K": rule.k, "TOP_GROUPS": top_groups, "NORMALIZE": rule.normalize}


def fits(logits: Tensor, rule: RoutingRule) -> bool:
    splits, rows, experts = logits.shape
    return splits <= MAX_SPLITS and rows <= MAX_ROWS and fits_rule(experts, rule)


def route_into(routes: Routes, logits: Tensor, bias: Tensor, rule: RoutingRule, first: int) -> None:
    """`logits` are float32 [splits, rows, experts]."""
    splits, rows, experts = logits.shape
    choices = routes.chosen.shape[1]
    launch = kernel("route", **rule_constants(experts, rule), MOST_SPLITS=MAX_SPLITS)
    launch(rows, experts, (logits, splits, bias, *routes, choices, first, float(rule.scale)))
