"""The specs of the published models, against the figures of their config.json files."""

from dataclasses import replace

import pytest

from dsa_runtime.config import presets
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.config.architectures.dspark import random_drafter
from dsa_runtime.config.caches import DraftCacheSpec, IndexCacheSpec, KdaStateSpec, LatentCacheSpec, OpenPoolSpec
from dsa_runtime.config.layers import PlainResidualSpec
from dsa_runtime.parallel.layout import Layout


def preset(name):
    return parse_shapes(presets.CONFIGS[name])


def test_a_ranks_caches_of_flashs_first_layers_and_its_mtp_layer():
    shapes = replace(preset("glm-5.3-flash").first_layers(4), uses_mtp=True)
    state = KdaStateSpec(heads=8, dim=128, taps=4, inputs=8 * (3 * 128 + 128 + 1))
    attention = LatentCacheSpec(latent=512, rope=0), IndexCacheSpec(dim=128, pool=4), OpenPoolSpec(pool=4, dim=128)
    assert Layout(tp=8, rank=3).share(shapes).cache_specs == (
        *((layer, state) for layer in (0, 1, 2)),
        *((layer, cache) for layer in (3, 45) for cache in attention),
    )
    assert shapes.mtp_spec.residual == PlainResidualSpec()


def test_a_drafters_caches_come_last_and_count_from_zero():
    shapes = preset("glm-5.2").first_layers(4)
    shapes = replace(shapes, drafter=replace(random_drafter(shapes), slides=(True, False)))
    attention = LatentCacheSpec(latent=512, rope=64), IndexCacheSpec(dim=128, pool=1)
    assert Layout(tp=16).share(shapes).cache_specs == (
        *((layer, cache) for layer in (0, 1, 2) for cache in attention),
        (3, attention[0]),  # it reuses layer 2's selection
        (0, DraftCacheSpec(token_values=256, sliding_window=2048)),  # one of the 8 key heads
        (1, DraftCacheSpec(token_values=256, sliding_window=None)),
    )
    assert not shapes.has_state


@pytest.mark.parametrize("pool", [1, 4])
def test_pooled_keys_and_hyper_connections_do_not_depend_on_kda(pool):
    config = presets.CONFIGS["glm-5.3-flash"]
    text = config["text_config"] | {"layer_types": ["deepseek_sparse_attention"] * 45, "index_kpool": pool}
    shapes = parse_shapes(config | {"text_config": text})
    assert shapes.kda is None and shapes.hyper.streams == 4
    assert shapes.has_state and (0, OpenPoolSpec(pool, 128)) in shapes.cache_specs
