"""Which layers of experts run as the one op `fused_moe`, and that they then compute the same."""

from dataclasses import replace

import pytest
import torch

from dsa_runtime.config.compose import compose, parse
from dsa_runtime.engine.preflight import configure_rank
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.models.mlp import Moe
from dsa_runtime.parallel.groups import Groups
from dsa_runtime.runner.build import build_model
from dsa_runtime.runner.capacity import wanted_capacity
from dsa_runtime.weights.loader import Weights
from dsa_runtime.weights.random_tensors import RandomTensors
from tests.tensors import BF16, error


def planned_rank(overrides):
    """The build and the model of a rank on an H200, without memory."""
    common = ["model.weights=random", "gpu=h200", "model.layers=5"]
    config = configure_rank(parse(compose([*common, *overrides.split()]), planning=True), rank=0)
    ledger = Ledger(torch.device("meta"))
    tensors = RandomTensors(config.shapes, ledger.device)
    return build_model(config, wanted_capacity(config), Groups.skipped(config.layout), ledger, tensors, {})


@pytest.mark.parametrize(
    ("overrides", "fuses"),
    [
        ("model=glm-5.2 parallel.tp=8 spec=mtp", True),
        ("model=deepseek-v3.2 parallel.tp=8 spec=none", True),
        ("model=glm-5.3-flash parallel.tp=8 spec=none", True),
        ("model=glm-5.2 parallel.tp=4 spec=none", False),
        ("model=glm-5.2 parallel.dp=8 spec=none", False),
        ("model=glm-5.2 parallel.tp=8 spec=none deterministic=true", False),
    ],
)
def test_the_layers_that_fuse_share_one_exchange(overrides, fuses):
    _, model = planned_rank(overrides)
    first, *others = (module for module in model.modules() if isinstance(module, Moe))
    assert (first.exchange is not None) == fuses
    assert others and all(layer.exchange is first.exchange for layer in others)


@pytest.mark.gpu
def test_a_fused_layer_computes_what_its_parts_do():
    planned, _ = planned_rank("model=glm-5.2 parallel.tp=8 spec=none")
    device = torch.device("cuda", 0)
    spec = replace(planned.shapes.layer_specs[-1].mlp, experts=32, held_experts=range(32))
    weights = Weights(RandomTensors(planned.shapes, device), Ledger(device), BF16)
    layer = Moe(replace(planned, weights=weights), spec, "model.layers.4.mlp")
    weights.load()
    assert planned.variant.backend is Backend.HOPPER and layer.exchange is not None
    x = torch.randn(4, planned.shapes.hidden, dtype=BF16, device=device)
    assert error(layer(x, None, None), layer.compute(layer.route(x, None))) < 5e-3
    assert layer.exchange.any()
