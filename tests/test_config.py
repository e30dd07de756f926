from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import hydra
import numpy as np
import pytest
from omegaconf import OmegaConf

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.config.compose import FUSION_SWITCH, compose, dotted_keys, parse
from dsa_runtime.config.schema import Between, Count, check
from dsa_runtime.config.settings import GraphSettings


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("cache.token=5", "cache.token is not a setting. Did you mean cache.tokens"),
        ("+cache.size=5", "cache.size is not a setting"),
        ("cache.tokens=many", "cache.tokens must be an integer"),
        ("cache.tokens=0", "cache.tokens must be between 1"),
        ("cache.tokens=2000000000", "cache.tokens=2000000000 does not fit"),
        ("indexer.quant=int4", "indexer.quant must be auto or fp8"),
        ("indexer.fused=maybe", "indexer.fused must be true or false"),
        ("model=llama", "model must be .*glm-5.2"),
        ("model.path=/no/such/folder", "is not a folder"),
        ("model.path=a(b", "Cannot read the override"),
        ("model.layers=9", "the model has only 4"),
        ("model=glm-5.2 model.weights=random", "The model does not fit"),
        ("sampling.top_p=2", "sampling: top_p must be between 0 and 1"),
        ("kernels=tuned model.dtype=float32", "kernels=tuned cannot run"),
        ("spec.steps=8", "spec.steps must be between 1 and 7"),
        ("spec=false", "spec take a name"),
        ("spec=tree spec.steps=7 spec.branching=8 spec.rows=2", "between 8 and 64"),
        ("spec=mtp spec.branching=2", "spec.branching shapes a tree"),
        ("spec=tree spec.rows=3", "spec.rows must be between 4 and 22"),
        ("spec=tree spec.steps=1 spec.branching=2 spec.rows=4", "spec.rows must be between 2 and 3"),
        ("parallel.tp=3", "parallel.tp=3 does not divide the model's 8 attention heads. .* include 1, 2, 4, 8"),
        ("parallel.cp=3", "parallel.cp=3 does not divide the model's 128 expert columns"),
        ("parallel.tp=4 parallel.cp=4 parallel.experts=whole", "tp=4 x parallel.cp=4 does not divide .* 8 experts"),
        ("parallel.cp=8 parallel.layer_split=true", "cannot share 4 layers among parallel.cp=8"),
        ("parallel.tp=2 parallel.layer_split=true", "Set parallel.cp"),
        ("parallel.tp=2 parallel.alone=true", "Add model.weights=random"),
        ("parallel.cp=2 compile=true", "compile=true cannot trace"),
        ("gpu=h200", "gpu=h200 is for the plan command"),
        ("deterministic=true parallel.cp=2", "deterministic=true does not .* parallel.cp"),
        ("deterministic=true cache.checkpoint_dtype=int8", "deterministic=true cannot .* cache.checkpoint_dtype=int8"),
        (
            "deterministic=true model=glm-5.3-flash model.weights=random",
            "deterministic=true cannot serve GLM-5.3-Flash",
        ),
        ("cache.checkpoint_dtype=int8", "for models with recurrent layers"),
        ("model=glm-5.3-flash model.weights=random spec=tree", "spec=tree needs a state for each branch"),
        ("model=glm-5.3-flash model.weights=random parallel.cp=2", "parallel.cp deals out"),
        ("model=glm-5.3-flash model.weights=random model.layers=3", "model.layers must be at least 4"),
    ],
)
def test_a_bad_setting_is_named(overrides, cause):
    with pytest.raises(DsaError, match=cause):
        Engine.from_overrides(overrides.split())


@pytest.mark.parametrize(
    ("variable", "overrides", "fused"),
    [("", [], True), ("0", [], True), ("1", [], False), ("1", ["indexer.fused=true"], True)],
)
def test_the_override_wins_over_sglangs_switch(variable, overrides, fused, monkeypatch):
    monkeypatch.setenv(FUSION_SWITCH, variable)
    assert parse(compose(overrides)).indexer.fused is fused


def test_the_default_sampling_is_the_classes():
    assert SamplingParams(**parse({}).sampling) == SamplingParams()


def test_engines_live_inside_a_users_hydra_application(tmp_path):
    (tmp_path / "app.yaml").write_text("length: 3\nengine:\n  sampling:\n    max_tokens: ${length}\n")
    with hydra.initialize_config_dir(str(tmp_path), version_base=None):
        with Engine(hydra.compose("app").engine) as first, Engine.from_overrides(["sampling.max_tokens=2"]) as second:
            assert [len(engine.generate(["import"])[0].token_ids) for engine in (first, second)] == [3, 2]
        assert hydra.compose("app", ["length=5"]).engine.sampling.max_tokens == 5


def test_the_docs_list_every_setting():
    docs = Path(__file__).parents[1] / "docs"
    keys = set(dotted_keys(OmegaConf.to_object(compose([])))) - {"model.name", "spec.method"}
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    settings = (docs / "settings.md").read_text() + (docs / "operating.md").read_text()
    interface = (docs / "interface.md").read_text()
    assert [key for key in leaves if f"`{key}`" not in settings and not key.startswith("sampling.")] == []
    assert [key for key in asdict(SamplingParams()) if f"`{key}`" not in interface] == []


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        (int, np.int64(3), 3),
        (float, 3, 3.0),
        (float, np.float32(0.5), 0.5),
        (str, Path("a/b"), "a/b"),
        (Count | None, None, None),
        (tuple[int, ...], np.arange(2), (0, 1)),
        (tuple[dict, ...] | None, [{"a": [1]}], ({"a": [1]},)),
    ],
)
def test_values_become_plain_python(annotation, given, expected):
    assert repr(check("key", given, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "given", "message"),
    [
        (int, True, "key must be an integer, not True."),
        (int, 1.0, "key must be an integer, not 1.0."),
        (Count | None, "1", "key must be an integer, not '1'."),
        (float, False, "key must be a finite number, not False."),
        (Annotated[float, Between(0)], float("nan"), "key must be a finite number, not nan."),
        (Annotated[float, Between(0)], -1, "key must be at least 0, not -1."),
        (bool, 1, "key must be true or false, not 1."),
        (str, b"a", "key must be text, not b'a'."),
        (tuple[str, ...], "ab", "key must be a list, not 'ab'."),
        (tuple[Annotated[int, Between(0, 2)], ...], [1, 3], "key[1] must be between 0 and 2, not 3."),
        (GraphSettings, 5, "key must be a mapping, not 5."),
        (GraphSettings, {"enabled": True}, "The setting key.max_streams is missing."),
        (GraphSettings, {"enable": True}, "key.enable is not a setting. Did you mean key.enabled?"),
    ],
)
def test_a_refused_value_is_named(annotation, given, message):
    with pytest.raises(DsaError) as refusal:
        check("key", given, annotation)
    assert str(refusal.value) == message
