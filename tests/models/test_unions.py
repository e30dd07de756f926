"""A model unites each selection once, and hands the unions to every layer that reuses it."""

import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.kernels.unions import LEAST_ROWS
from dsa_runtime.models.attention import Attention
from dsa_runtime.ops.unions import attend_unions, unite


def test_each_layer_gets_the_unions_of_its_own_selection():
    prompt = list(range(10, 20 + LEAST_ROWS))
    params = SamplingParams(max_tokens=3, temperature=0)
    united, attended = [], []

    def counting_unite(selection, heads):
        united.append(selection)
        return unite.reference(selection, heads)

    def checking_attend(queries, rotated_queries, cache, selection, unions, scale):
        attended.append(selection)
        assert all(map(torch.equal, unions, unite.reference(selection, queries.shape[1])))
        return attend_unions.reference(queries, rotated_queries, cache, selection, unions, scale)

    with Engine.from_overrides(["device=cpu", "spec=none"]) as engine:
        [expected] = engine.generate([prompt], params)
        engine.flush_cache()
        layers = [module for module in engine._core.runner.model.modules() if isinstance(module, Attention)]
        for layer in layers:
            layer.may_unite = True
            layer.unite = counting_unite
            layer.attend_unions = checking_attend
        [found] = engine.generate([prompt], params)
    assert found.token_ids == expected.token_ids
    assert len(united) == sum(layer.indexer is not None for layer in layers) < len(layers) == len(attended)
