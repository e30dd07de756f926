"""The dense MLP and the mixture of experts."""

from torch import Tensor, nn

from dsa_runtime.models.parts import Build, Linear, Operand
from dsa_runtime.ops.moe import adapted_experts, experts, route
from dsa_runtime.ops.rowwise import quantize, swiglu
from dsa_runtime.parallel.dispatch import RoutedRows
from dsa_runtime.weights.loader import Parts


def _gate_up(name: str, width: int) -> Parts:
    return [(f"{name}.gate_proj.weight", width), (f"{name}.up_proj.weight", width)]


def _is_adapted(build: Build, names: list[str]) -> bool:
    updates = build.weights.updates
    return bool(updates) and any(f"{n}.{part}_proj.weight" in updates for n in names for part in ("gate", "up", "down"))


class Mlp(nn.Module):
    def __init__(self, build: Build, name: str, width: int) -> None:
        super().__init__()
        self.gate_up = Linear(build, _gate_up(name, width), build.shapes.hidden)
        self.down = Linear(build, [(f"{name}.down_proj.weight", build.shapes.hidden)], width)
        self.swiglu, self.limit = build.pick(swiglu), build.shapes.swiglu_limit

    def forward(self, x: Tensor, made: Operand | None = None) -> Tensor:
        return self.down(self.swiglu(self.gate_up(x, made), self.limit))


class Moe(nn.Module):
    """This rank's experts, or its slices of them all."""

    def __init__(self, build: Build, name: str) -> None:
        super().__init__()
        s, weights = build.shapes, build.weights
        self.gate = weights.plain([(f"{name}.gate.weight", s.experts)], s.hidden)
        self.correction = weights.vector(f"{name}.gate.e_score_correction_bias", s.experts)
        names = [f"{name}.experts.{expert}" for expert in s.held_experts]
        # A shared expert that looks like the others joins their stacks, which saves its own kernels.
        shared = f"{name}.shared_experts"
        alike = len({weights.checkpoint.is_fp8(f"{expert}.up_proj.weight") for expert in (names[0], shared)}) == 1
        alike = alike and not _is_adapted(build, [shared])
        joins = alike and s.shared_width == s.expert_width and len(names) == s.experts
        names += [shared] if joins else []
        self.shared = Mlp(build, shared, s.shared_width) if s.shared_width and not joins else None
        self.rule = s.experts_per_token, s.expert_groups, s.top_groups, s.normalize_routes, s.route_scale
        self.first, self.joins, self.limit = s.held_experts.start, joins, s.swiglu_limit
        first = [_gate_up(n, s.expert_width) for n in names], s.hidden
        second = [[(f"{n}.down_proj.weight", s.hidden)] for n in names], s.expert_width
        # Merged, the experts could not stay FP8, and they are nearly all of the model's memory.
        self.factors = [*weights.keep_apart(*first), *weights.keep_apart(*second)] if _is_adapted(build, names) else []
        (self.gate_up, self.gate_up_scale), (self.down, self.down_scale) = weights.stack(*first), weights.stack(*second)
        self.adapted_experts = build.pick(adapted_experts)
        self.router, self.experts, self.quantize = build.pick(route), build.pick(experts), build.pick(quantize)
        self.dispatcher = build.communicator.dispatcher(self.first)

    def forward(self, x: Tensor, made: Operand | None = None) -> Tensor:
        rows = self.dispatcher.dispatch(self.route(x, made))
        return self.dispatcher.combine(self.compute(rows))

    def route(self, x: Tensor, operand: Operand | None) -> RoutedRows:
        chosen, weights = self.router(x, self.gate, self.correction, *self.rule, self.first, self.joins)
        return RoutedRows(x, operand, chosen, weights)

    def compute(self, rows: RoutedRows) -> Tensor:
        """For each row, the weighted sum of those of its experts that this rank holds, the shared one included."""
        x, chosen, weights = rows.hidden, rows.experts, rows.weights
        operand: Operand = (x, None) if self.gate_up_scale is None else rows.operand or self.quantize(x, False)
        matrices = self.gate_up, self.gate_up_scale, self.down, self.down_scale
        if self.factors:
            routed = self.adapted_experts(x, self.factors, *operand, chosen, weights, *matrices, self.limit)
        else:
            routed = self.experts(*operand, chosen, weights, *matrices, self.limit, x.dtype)
        return routed if self.shared is None else routed + self.shared(x, operand)
