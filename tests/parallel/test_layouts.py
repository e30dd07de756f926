"""Real processes over gloo. They stay for all of a module's engines, as under torchrun, which saves their imports."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from functools import cache

import pytest
import torch
import torch.distributed as dist

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.parallel.collectives import Group
from dsa_runtime.parallel.groups import gloo_backend
from dsa_runtime.weights.shards import Shards
from tests.adapters import write_adapter
from tests.checkpoints import random_prompts
from tests.marks import slow
from tests.models.test_against_transformers import distances

COMMON = "device=cpu", "cache.tokens=1024", "scheduler.chunk_tokens=50", "scheduler.max_requests=3"


@pytest.fixture
def engine_on(followers, monkeypatch):
    return lambda model, layout, *overrides: model.engine(*COMMON, *followers.lead(layout, monkeypatch), *overrides)


def run(engine):
    """One token alone, fewer tokens than ranks, a mixed batch in chunks, then a hit that ends inside a page."""
    one, three, long, other = random_prompts(1, 3, 150, 70)
    greedy = SamplingParams(max_tokens=6, top_logprobs=2, prompt_logprobs=True)
    drawn = SamplingParams(max_tokens=9, logprobs=True, temperature=0.9, top_p=0.9, seed=3)
    prompts = [[one], [three], [long, other, three], [long[:100] + other[:9]]]
    params = [greedy, greedy, [greedy, drawn, drawn], replace(drawn, temperature=0)]
    outputs = [output for job in zip(prompts, params, strict=True) for output in engine.generate(*job)]
    assert outputs[-1].cached_tokens >= 99
    return [prompt for batch in prompts for prompt in batch], outputs


@pytest.fixture(scope="module")
def one_process(checkpoint):
    @cache
    def outputs(fp8, *overrides):
        with checkpoint("sharded", fp8, True).engine(*COMMON, *overrides) as engine:
            return run(engine)[1]

    return outputs


@pytest.mark.parametrize(
    ("layout", "fp8", "spec"),
    [
        slow("tp=2 experts=width", True, "mtp"),
        ("tp=2 experts=whole", False, "tree"),
        ("cp=2 experts=whole", True, "mtp"),
        ("cp=2 layer_split=true", False, "mtp"),
        slow("tp=4 experts=width", False, "mtp"),
        slow("tp=4 experts=whole", True, "none"),
        slow("cp=4 experts=width", False, "tree"),
        slow("cp=4 layer_split=true", True, "tree"),
        ("tp=2 cp=2 experts=whole", False, "mtp"),
        ("tp=2 cp=2 experts=width layer_split=true", True, "mtp"),
    ],
)
def test_ranks_give_one_processs_outputs(checkpoint, engine_on, one_process, layout, fp8, spec):
    model, expected = checkpoint("sharded", fp8, True), one_process(fp8, f"spec={spec}")
    with engine_on(model, layout, f"spec={spec}") as engine:
        prompts, outputs = run(engine)
    for prompt, found, wanted in zip(prompts, outputs, expected, strict=True):
        assert (found.token_ids, found.rounds) == (wanted.token_ids, wanted.rounds)
        assert found.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)
        assert (found.prompt_logprobs or []) == pytest.approx(wanted.prompt_logprobs or [], abs=1e-3)
        oracle = model.logprobs(prompt + found.token_ids)[len(prompt) - 1 : -1]
        assert found.logprobs == pytest.approx(oracle[range(len(oracle)), found.token_ids].tolist(), abs=1e-3)


@pytest.mark.parametrize("layout", ["tp=2", slow("tp=4")])
def test_ranks_draft_as_well_as_one_process(followers, monkeypatch, layout):
    """With trained weights, since nearly all drafts of random ones are rejected whether they are right or wrong."""

    def tokens_and_rounds(*overrides):
        with Engine.from_overrides([*COMMON, "spec=mtp", *overrides]) as engine:
            [output] = engine.generate(["def mean(values):"], SamplingParams(max_tokens=24))
        return output.token_ids, output.rounds

    tokens, rounds = tokens_and_rounds()
    assert rounds < 16
    assert tokens_and_rounds(*followers.lead(layout, monkeypatch)) == (tokens, rounds)


@pytest.mark.parametrize("layout", ["tp=4 experts=width", "tp=2 cp=2 experts=whole"])
def test_an_adapter_is_shared_out_too(checkpoint, engine_on, tmp_path, layout):
    model, [prompt] = checkpoint("sharded", True, True), random_prompts(60)
    merged = write_adapter(model, tmp_path)
    with engine_on(model, layout, f"lora.path='{tmp_path}'") as engine:
        [output] = engine.generate([prompt], SamplingParams(max_tokens=4, logprobs=True, prompt_logprobs=True))
    assert distances(merged, prompt, output).max() < 1e-3


def test_deterministic_ranks(checkpoint, engine_on, monkeypatch):
    ordered, original = [], Group.ordered_sum
    monkeypatch.setattr(Group, "ordered_sum", lambda *arguments: ordered.append(1) or original(*arguments))
    model, prompts = checkpoint("sharded", True, True), random_prompts(9, 2, 3)
    params = SamplingParams(max_tokens=3, logprobs=True, prompt_logprobs=True)
    with engine_on(model, "tp=4", "deterministic=true") as engine:
        [alone], together = engine.generate(prompts[:1], params), engine.generate(prompts[::-1], params)[-1]
    assert ordered  # gloo's own sum would pass the rest
    assert (alone.prompt_logprobs, alone.logprobs) == (together.prompt_logprobs, together.logprobs)
    assert distances(model, prompts[0], alone).max() < 1e-3


@pytest.mark.parametrize(("rows", "width"), [(1, 6), (40, 6), (40, 7)], ids=["few", "many", "uneven"])
def test_the_ordered_sum_goes_by_rank(rows, width):
    parts, store = torch.randn(3, rows, width) * torch.tensor([1e4, 1, 1e4])[:, None, None], dist.HashStore()

    def rank(number):
        backend = gloo_backend(store, number, 3, timedelta(seconds=60), True)
        return Group(backend, number, 3).ordered_sum(parts[number], Backend.REFERENCE), backend

    with ThreadPoolExecutor(3) as threads:
        assert all(torch.equal(found, parts[0] + parts[1] + parts[2]) for found, _ in list(threads.map(rank, range(3))))


@pytest.mark.slow
def test_the_layer_split_under_preemption_with_quantized_caches(checkpoint, engine_on):
    model, prompts = checkpoint("sharded", False, True), random_prompts(60, 55, 40)
    overrides, params = ("cache.tokens=192", "cache.dtype=fp8", "indexer.quant=fp8"), SamplingParams(max_tokens=16)
    with model.engine(*COMMON, *overrides) as engine:
        expected = [output.token_ids for output in engine.generate(prompts, params)]
    with engine_on(model, "cp=2 layer_split=true", *overrides) as engine:
        assert [output.token_ids for output in engine.generate(prompts, params)] == expected
        assert engine.stats()["preemptions"] > 0


def test_the_plan_is_what_a_rank_allocates(checkpoint, engine_on, run_json):
    model, layout = checkpoint("sharded", True, True), "tp=2 cp=2 layer_split=true"
    overrides = f"model.path={model.folder}", "model.dtype=float32", *(f"parallel.{word}" for word in layout.split())
    planned = run_json("plan", *COMMON, *overrides)[1]
    with engine_on(model, layout) as engine:
        booked, runner = engine.stats()["memory"], engine._core.runner
        pools = [
            pool
            for own in (runner.kv_cache, runner.placement.packed)
            for pool in (*own.latent.values(), *own.index.values())
        ]
        assert sorted(runner.kv_cache.latent) == [0, 1, 2, 5]  # the last is the MTP layer
    allocated = sum({pool.data_ptr(): pool.nbytes for pool in pools}.values())
    assert planned["bytes_per_token"] * (1024 + 64) == allocated
    exact = planned["bytes_per_rank"].keys() - planned["estimates"]
    assert "fetched cache" in exact and all(planned["bytes_per_rank"][owner] == booked[owner] for owner in exact)


def test_fetches_send_the_occupied_pages_whatever_the_pool(checkpoint, engine_on, monkeypatch):
    sent, broadcast = [], Group.broadcast
    monkeypatch.setattr(Group, "broadcast", lambda self, x, root: (sent.append(x.nbytes), broadcast(self, x, root)))
    page = 64 * 4 * (5 * (44 + 12) + 3 * 24)  # five layers' latents and three index caches, in float32
    for pool in (1024, 16384):
        overrides = f"cache.tokens={pool}", "spec=none", "scheduler.chunk_tokens=512"
        with engine_on(checkpoint("sharded", False, True), "cp=2 layer_split=true", *overrides) as engine:
            for length, tokens, pages in ((10, 1, 1), (300, 1, 5), (150, 2, 3 + 4)):  # a round's are a power of two
                sent.clear()
                engine.generate(random_prompts(length), SamplingParams(max_tokens=tokens))
                assert sum(sent) == pages * page


@pytest.mark.parametrize("experts", ["width", "whole"])
def test_a_rank_reads_only_its_slices(checkpoint, engine_on, monkeypatch, experts):
    model, read, sizes = checkpoint("sharded", False, True), Shards.read, {}

    def counting(self, name, *arguments):
        sizes[name] = (tensor := read(self, name, *arguments)).numel()
        return tensor

    monkeypatch.setattr(Shards, "read", counting)
    engine_on(model, f"tp=4 experts={experts}").close()
    for part in ("experts", "q_b_proj", "o_proj", "lm_head"):
        whole = sum(tensor.numel() for name, tensor in model.weights.items() if part in name)
        assert sum(size for name, size in sizes.items() if part in name) == pytest.approx(whole / 4, rel=0.01)


def test_fp8_slices_stay_fp8_only_between_blocks(checkpoint, engine_on):
    model, [prompt] = checkpoint("sharded", True, True), random_prompts(18)
    with engine_on(model, "tp=2 experts=width", "model.dtype=bfloat16") as engine:
        layers = engine._core.runner.model.layers
        assert layers[0].mlp.down.weight.dtype == torch.float8_e4m3fn and layers[1].mlp.down.dtype == torch.bfloat16
        [output] = engine.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=True))
    error = torch.tensor(output.prompt_logprobs) - model.logprobs(prompt)[range(17), prompt[1:]]
    assert error.abs().median() < 0.15  # FP8 activations; another rank's scales give over 0.5
