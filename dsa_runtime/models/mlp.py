"""The dense MLP and the mixture of experts."""

import torch
from torch import Tensor, nn

from dsa_runtime.batch import Batch
from dsa_runtime.config.layers import DenseMlpSpec, MoeSpec
from dsa_runtime.kernels import arguments
from dsa_runtime.kernels.hopper.fused_moe import exchange_words, fits_layer
from dsa_runtime.models.parts import Build, InputQuantizer, Linear, Operand
from dsa_runtime.ops.moe import fused_moe, route
from dsa_runtime.ops.rowwise import swiglu
from dsa_runtime.parallel.dispatch import RoutedRows
from dsa_runtime.weights.formats.base import Matrix, WeightFormat
from dsa_runtime.weights.loader import Parts

MATRICES = "gate_proj.weight", "up_proj.weight", "down_proj.weight"


class Mlp(nn.Module):
    """A SwiGLU MLP, or this rank's slice of its width."""

    def __init__(self, build: Build, spec: DenseMlpSpec, name: str) -> None:
        super().__init__()
        hidden = build.shapes.hidden
        self.gate_up = Linear(build, _gate_up_parts(name, spec.width), hidden)
        self.down = Linear(build, _down_parts(name, hidden), spec.width)
        self.limit = spec.swiglu_limit
        self.swiglu = build.pick(swiglu)

    def forward(self, x: Tensor, quantized: Operand | None = None, batch: Batch | None = None) -> Tensor:
        """It takes the batch only because the experts do."""
        return self.down(self.swiglu(self.gate_up(x, quantized), self.limit))


class Moe(nn.Module):
    """A mixture of experts: this rank's experts, or its slices of them all."""

    def __init__(self, build: Build, spec: MoeSpec, name: str) -> None:
        super().__init__()
        weights = build.weights
        hidden = build.shapes.hidden
        self.gate = weights.plain([(f"{name}.gate.weight", spec.experts)], hidden)
        self.correction = weights.vector(f"{name}.gate.e_score_correction_bias", spec.experts)
        self.rule = arguments.RoutingRule(
            spec.experts_per_token, spec.groups, spec.top_groups, spec.normalize_routes, spec.route_scale
        )
        self.first_expert = spec.held_experts.start
        self.limit = spec.swiglu_limit

        stacked = [f"{name}.experts.{expert}" for expert in spec.held_experts]
        shared = f"{name}.shared_experts"
        self.stacks_shared = _can_stack_shared(build, spec, shared, routed=stacked[0])
        self.shared: Mlp | None = None
        if self.stacks_shared:
            stacked.append(shared)
        elif spec.shared_width:
            self.shared = Mlp(build, DenseMlpSpec(spec.shared_width, spec.swiglu_limit), shared)

        gate_ups = [_gate_up_parts(expert, spec.expert_width) for expert in stacked]
        downs = [_down_parts(expert, hidden) for expert in stacked]
        # With an adapter merged, the experts could not stay quantized, and they are nearly all of the model's memory.
        self.factors: list[Tensor] = []
        if _is_adapted(build, stacked):
            self.factors += weights.adapter.take_factors(gate_ups, hidden)
            self.factors += weights.adapter.take_factors(downs, spec.expert_width)
        weight_format, self.gate_up, self.down = weights.experts(gate_ups, hidden, downs, spec.expert_width)
        self.stacks = weight_format.expert_arguments(self.gate_up, self.down)
        if self.shared is not None and _shared_is_shaped_alike(spec) and not self.factors:
            self._offer_shared(weight_format, self.shared)
        self.operand = InputQuantizer(build, self.gate_up.format)
        self.router = build.pick(route)
        self.experts = build.pick(weight_format.experts)
        self.adapted_experts = build.pick(weight_format.adapted_experts)
        self.dispatcher = build.communicator.dispatcher(self.first_expert, spec.experts)

        self.fused_moe = build.pick(fused_moe)
        self.exchange: Tensor | None = None  # if the layer runs as `fused_moe`
        if self._can_fuse(build):
            # One buffer for all layers stays in L2, where the kernel's blocks reach it soonest.
            words = exchange_words(spec.experts, spec.experts_per_token)
            self.exchange = weights.ledger.shared_zeros("expert exchange", (words,), torch.int32)

    def _can_fuse(self, build: Build) -> bool:
        """Whether one kernel can run the whole layer for a few rows."""
        if not build.variant.takes_fastest_kernels:
            return False
        rows_stay = build.communicator.dp is None and build.communicator.cp is None
        is_plain = self.stacks_shared and not self.factors
        if not (rows_stay and is_plain and isinstance(self.stacks, arguments.ExpertWeights)):
            return False
        return fits_layer(arguments.Router(self.gate, self.correction), self.rule, self.stacks)

    def _offer_shared(self, weight_format: WeightFormat, shared: Mlp) -> None:
        """Leave the shared expert to the routed experts' op, if their format takes it. That saves its own kernels."""
        gate_up = Matrix(shared.gate_up.format, shared.gate_up.matrix)
        down = Matrix(shared.down.format, shared.down.matrix)
        stacks = weight_format.with_shared_expert(self.stacks, gate_up, down)
        if stacks is not None:
            self.stacks = stacks
            self.stacks_shared = True
            self.shared = None

    def forward(self, x: Tensor, quantized: Operand | None, batch: Batch) -> Tensor:
        if self.exchange is not None:
            assert isinstance(self.stacks, arguments.ExpertWeights)
            router = arguments.Router(self.gate, self.correction)
            operand = arguments.Operand(*self.operand(x, quantized))
            return self.fused_moe(x, router, self.rule, operand, self.stacks, self.limit, self.exchange)
        rows = self.dispatcher.dispatch(self.route(x, quantized), batch)
        return self.dispatcher.combine(self.compute(rows), batch)

    def route(self, x: Tensor, quantized: Operand | None) -> RoutedRows:
        chosen, weights = self.router(x, self.gate, self.correction, self.rule, self.first_expert, self.stacks_shared)
        return RoutedRows(x, quantized, chosen, weights)

    def compute(self, rows: RoutedRows) -> Tensor:
        """For each row, the weighted sum of those of its experts that this rank holds, the shared one included."""
        x = rows.hidden
        values, scales = self.operand(x, rows.operand)
        operand = arguments.Operand(values, scales)
        routes = arguments.Routes(rows.experts, rows.weights)
        if self.factors:
            routed = self.adapted_experts(x, self.factors, operand, routes, self.stacks, self.limit)
        else:
            routed = self.experts(operand, routes, self.stacks, self.limit, x.dtype)
        if self.shared is None:
            return routed
        quantized = rows.operand if scales is None else (values, scales)
        return routed + self.shared(x, quantized)


class RowByRowMoe(Moe):
    """For `deterministic=true` on the references, which need one row at a time, when other groups' rows arrive too."""

    def compute(self, rows: RoutedRows) -> Tensor:
        by_row = zip(rows.hidden.split(1), rows.experts.split(1), rows.weights.split(1), strict=True)
        compute = super().compute
        return torch.cat([compute(RoutedRows(x.clone(), None, experts, weights)) for x, experts, weights in by_row])


def _gate_up_parts(name: str, width: int) -> Parts:
    return [(f"{name}.gate_proj.weight", width), (f"{name}.up_proj.weight", width)]


def _down_parts(name: str, hidden: int) -> Parts:
    return [(f"{name}.down_proj.weight", hidden)]


def _is_adapted(build: Build, experts: list[str]) -> bool:
    names = (f"{expert}.{matrix}" for expert in experts for matrix in MATRICES)
    return build.weights.adapter.changes_any(names)


def _shared_is_shaped_alike(spec: MoeSpec) -> bool:
    """Whether this rank holds the same slice of the shared expert as of every routed one."""
    return spec.shared_width == spec.expert_width and len(spec.held_experts) == spec.experts


def _can_stack_shared(build: Build, spec: MoeSpec, shared: str, routed: str) -> bool:
    """Whether the shared expert looks like the routed ones. Then it joins their stacks, which saves its own kernels."""
    format_of = build.weights.checkpoint.format_of
    return (
        _shared_is_shaped_alike(spec)
        and all(format_of(f"{shared}.{matrix}") is format_of(f"{routed}.{matrix}") for matrix in MATRICES)
        and not _is_adapted(build, [shared])
    )
