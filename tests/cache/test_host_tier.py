"""A prefix that comes back from the host gives what an undisturbed run gives."""

import threading
from dataclasses import replace

import pytest
import torch

from dsa_runtime import DsaError, Engine
from dsa_runtime.runner.host_copier import HostCopier, bursts
from dsa_runtime.scheduler.request import RequestStatus
from tests.cache import blocked_worker
from tests.cache.families import PARAMS, assert_same, empty_the_device, held_units
from tests.marks import slow
from tests.stepping import running, step

HOST = "cache.tokens=512", "cache.host_tokens=2048"
FAMILIES = [
    "embedded mtp",
    "embedded dspark",
    "flash mtp",
    slow("embedded none"),
    slow("embedded tree"),
    slow("deepseek-scaled none"),
    slow("deepseek-scaled mtp"),
    slow("deepseek-scaled tree"),
    slow("glm dspark"),
    slow("flash none"),
]


def check_restores(engine, overrides, prompt):
    """A repeat and a further turn, each from an emptied device, against an engine that caches nothing."""
    with Engine.from_overrides([*overrides, "cache.prefix=false"]) as control:
        [first] = control.generate([prompt], PARAMS)
        turn = [*prompt, *first.token_ids, *prompt[:9]]
        [second] = control.generate([turn], PARAMS)
    assert_same(engine.generate([prompt], PARAMS)[0], first)
    for text, wanted, cached in ((prompt, first, 199), (turn, second, 211)):
        if engine._core.config.layout.ranks > 1:  # another text overwrites the other ranks' pages
            engine.generate([prompt[::-1] * 2 + prompt[:100]], replace(PARAMS, max_tokens=1), namespace=str(cached))
        empty_the_device(engine._core)
        [found] = engine.generate([text], PARAMS)
        assert_same(found, wanted)
        assert found.cached_tokens == cached
    assert engine.stats()["prefix_cache"]["host"]["loads"] == 2
    assert held_units(engine._core) == 0


@pytest.mark.parametrize("name", FAMILIES)
def test_a_restored_prefix_changes_neither_text_nor_rounds(family, name):
    overrides, prompt = family(name)
    with Engine.from_overrides([*overrides, *HOST]) as engine:
        check_restores(engine, overrides, prompt)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        slow("embedded mtp", "cp=2 layer_split=true"),
        slow("embedded tree", "tp=2"),
        slow("embedded dspark", "tp=2"),
        slow("flash mtp", "tp=2"),
        slow("sharded dspark", "tp=4"),
        slow("sharded mtp", "tp=2 cp=2 layer_split=true"),
    ],
)
def test_ranks_store_once_and_all_restore(family, followers, monkeypatch, name, layout):
    overrides, prompt = family(name)
    with Engine.from_overrides([*overrides, *HOST, *followers.lead(layout, monkeypatch)]) as engine:
        monkeypatch.undo()  # the control has one rank
        check_restores(engine, overrides, prompt)


@pytest.mark.slow
def test_each_data_parallel_group_has_its_own_records(family, followers, monkeypatch):
    overrides, prompt = family("embedded mtp")
    prompts = [prompt, prompt[7:]]
    with Engine.from_overrides([*overrides, *HOST, *followers.lead("dp=2 tp=2", monkeypatch)]) as engine:
        wanted = engine.generate(prompts, PARAMS)
        engine.generate([(text[::-1] * 3)[:500] for text in prompts], replace(PARAMS, max_tokens=1))
        found = engine.generate(prompts[::-1], PARAMS)[::-1]  # each must find the group whose host tier has it
        assert [group["prefix_cache"]["host"]["loads"] for group in engine.stats()["groups"]] == [1, 1]
        assert held_units(engine._core) == 0
    for warm, cold, text in zip(found, wanted, prompts, strict=True):
        assert_same(warm, cold)
        assert warm.cached_tokens == len(text) - 1


@pytest.mark.parametrize(
    "name", ["embedded mtp cache.dtype=fp8 indexer.quant=fp8", slow("flash none cache.checkpoint_dtype=int8")]
)
def test_quantized_caches_come_back_bit_for_bit(family, monkeypatch, name):
    monkeypatch.setattr("dsa_runtime.runner.host_copier.MOST_STAGED_PAGES", 3)  # so that a copy takes several turns
    overrides, prompt = family(name)
    with Engine.from_overrides([*overrides, *HOST]) as engine:
        _, from_device = (engine.generate([prompt], PARAMS)[0] for _ in range(2))
        empty_the_device(engine._core)
        assert engine.generate([prompt], PARAMS) == [from_device]


def test_bursts_are_bounded_and_keep_each_word_in_its_place():
    staged = torch.arange(40)
    lengths = [3, 4, 2, 23, 8]
    found = list(bursts(zip(staged.split(lengths), (100 + staged).split(lengths), strict=True), most_words=8))
    assert [[len(piece) for piece, _ in burst] for burst in found] == [[3, 4], [2], [8], [8], [7], [8]]
    pieces, places = zip(*(pair for burst in found for pair in burst), strict=True)
    assert torch.cat(pieces).tolist() == list(range(40)) and torch.cat(places).tolist() == list(range(100, 140))


def test_a_preempted_request_resumes_from_the_host(family):
    overrides, prompt = family("embedded none model.layers=1")
    prompts = [prompt[100:160], prompt[:190]]
    params = [replace(PARAMS, max_tokens=72), replace(PARAMS, max_tokens=12)]
    with Engine.from_overrides([*overrides, "cache.tokens=320", "cache.host_tokens=1024"]) as engine:
        outputs = engine.generate(prompts, params)
        stats = engine.stats()
    with Engine.from_overrides(overrides) as control:
        assert [output.token_ids for output in outputs] == [o.token_ids for o in control.generate(prompts, params)]
    assert (stats["preemptions"], stats["prefix_cache"]["host"]["loads"]) == (1, 1)
    assert stats["prefill_tokens"] == 60 + 190 + 1


def test_namespaces_flushes_and_short_gains(family):
    overrides, prompt = family("embedded none")
    with Engine.from_overrides([*overrides, *HOST]) as engine:

        def cached(text, namespace=None):
            empty_the_device(engine._core)
            return engine.generate([text], replace(PARAMS, max_tokens=1), namespace=namespace)[0].cached_tokens

        assert [cached(prompt), cached(prompt, "other"), cached(prompt, "other")] == [0, 0, 199]
        assert [cached(prompt[:64]), cached(prompt[:65])] == [0, 64]  # less than a page is computed
        engine.flush_cache()
        pages = engine.stats()["prefix_cache"]["host"]["components"]["full"]
        assert (pages["free"], cached(prompt)) == (32, 0)


@pytest.mark.parametrize("ending", ["result", "abort", "failure"])
def test_others_go_on_while_a_request_loads(family, monkeypatch, ending):
    overrides, prompt = family("embedded none")
    may_copy = threading.Event()
    copy_all = HostCopier._copy_all
    with Engine.from_overrides([*overrides, *HOST]) as engine:
        [wanted] = engine.generate([prompt], PARAMS)
        empty_the_device(engine._core)
        monkeypatch.setattr(HostCopier, "_copy_all", lambda *arguments: may_copy.wait(30) and copy_all(*arguments))
        loading = engine.submit(prompt, PARAMS)
        other = engine.submit(prompt[50:60], replace(PARAMS, max_tokens=4))
        assert len(other.result().token_ids) == 4
        assert [request.status for request in running(engine)] == [RequestStatus.LOADING]
        if ending == "abort":
            engine._core.abort_request(running(engine)[0].id)
        threading.Timer(0.05, may_copy.set).start()
        if ending == "failure":
            engine._shared._outputs.process(engine._core.reset())
        else:
            step(engine)
        assert loading.result().finish_reason == ("length" if ending == "result" else "abort")
        assert held_units(engine._core) == 0
        assert_same(engine.generate([prompt], PARAMS)[0], wanted)


def test_a_load_ends_only_when_every_rank_has_copied(family, monkeypatch, tmp_path):
    overrides, prompt = family("embedded none model.layers=1")
    blocker = tmp_path / "blocker"
    monkeypatch.setattr("dsa_runtime.engine.multiproc_executor.WORKER", blocked_worker.__name__)
    monkeypatch.setenv(blocked_worker.BLOCKER, str(blocker))
    with Engine.from_overrides([*overrides, *HOST, "parallel.tp=2"]) as engine:
        [wanted] = engine.generate([prompt], PARAMS)
        empty_the_device(engine._core)
        blocker.touch()
        try:
            loading = engine.submit(prompt, PARAMS)
            step(engine)
            engine._core.runner.host_copier.wait()  # rank 0 has done its part
            for _ in range(3):
                step(engine)
            assert [request.status for request in running(engine)] == [RequestStatus.LOADING]
        finally:
            blocker.unlink()
        assert_same(loading.result(), wanted)


def test_plan_counts_the_host_tier(run_json):
    rank = "model=glm-5.2", "gpu=h200", "parallel.tp=8", "cache.dtype=fp8", "spec=none", "scheduler.max_requests=1"
    _, plan = run_json("plan", *rank, "cache.host_tokens=1000000")
    token_bytes = 78 * 656 + 21 * 132  # latents, and the index keys of the layers that own an indexer
    assert (plan["host_tokens"], plan["host_bytes"]) == (10**6, {"full": 10**6 * token_bytes})
    assert plan["bytes_per_rank"]["host tier staging"] == 2**28


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cache.host_tokens=64 cache.prefix=false", "needs cache.prefix=true"),
        ("cache.host_tokens=2000000000", "this host has .* free. Lower cache.host_tokens"),
        ("cache.host_tokens=-1", "cache.host_tokens must be"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(DsaError, match=message):
        Engine.from_overrides(overrides.split())
