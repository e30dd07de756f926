"""Scheduling, preemption, aborts and capacity. None of them may change what a request generates."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from dsa_runtime import DsaError, SamplingParams
from dsa_runtime.engine.output_processor import OutputProcessor
from tests.checkpoints import random_prompts

PROMPTS = random_prompts(60, 100, 7, 63, 64, 30)
MIXED = [
    SamplingParams(max_tokens=80, temperature=index % 2, seed=index, top_k=50, logprobs=True, prompt_logprobs=True)
    for index in range(len(PROMPTS))
]


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("deepseek-scaled")


@pytest.fixture(scope="module")
def alone(model):
    with model.engine() as engine:
        return [engine.generate([prompt], params)[0] for prompt, params in zip(PROMPTS, MIXED, strict=True)]


def assert_same(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert (output.token_ids, output.finish_reason) == (wanted.token_ids, wanted.finish_reason)
        assert output.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
        assert output.prompt_logprobs == pytest.approx(wanted.prompt_logprobs, abs=1e-4)


def assert_idle(engine):
    stats = engine.stats()
    assert (stats["running"], stats["waiting"], stats["free_tokens"]) == (0, 0, stats["capacity_tokens"])


@pytest.mark.parametrize(("tokens", "chunk"), [(192, 4096), (320, 24), (448, 64)])
def test_preemption_changes_no_text(model, alone, tokens, chunk):
    with model.engine(f"cache.tokens={tokens}", f"scheduler.chunk_tokens={chunk}") as engine:
        assert_same(engine.generate(PROMPTS, MIXED), alone)
        assert engine.stats()["preemptions"] > 0
        assert_idle(engine)


def prompt_top_logprobs(engine, counts):
    """Only the server asks for these, so the requests go to the core."""
    core = engine._core
    outputs = OutputProcessor()
    collectors = []
    for prompt, count in zip(PROMPTS, counts, strict=True):
        request = core.inputs.process(prompt, replace(MIXED[0], max_tokens=10))
        request = replace(request, prompt_top_logprobs=count)
        collectors.append(outputs.track(request))
        core.add_request(request)
    while core.has_work:
        outputs.process(core.step())
    return [collector.prompt_top_logprobs for collector in collectors]


def test_a_prompts_likeliest_tokens_outlast_preemption(model):
    counts = [2, 3, 0, 1, 20, 2]
    with model.engine("cache.tokens=256", "scheduler.chunk_tokens=24") as engine:
        found = prompt_top_logprobs(engine, counts)
        assert engine.stats()["preemptions"] > 0
    for prompt, count, rows in zip(PROMPTS, counts, found, strict=True):
        if count == 0:
            assert rows == []
            continue
        expected = model.logprobs(prompt)[:-1]
        assert len(rows) == len(expected)
        for row, logprobs in zip(rows, expected, strict=True):
            assert list(row.values()) == pytest.approx(logprobs.topk(count).values.tolist(), abs=1e-3)
            assert list(row.values()) == pytest.approx(logprobs[list(row)].tolist(), abs=1e-3)


def test_padding_rows_and_unwritten_memory_are_never_read(model, alone):
    with model.engine("scheduler.max_requests=4") as engine:
        pools = engine._core.runner.kv_cache
        tensors = [*pools.latent.values(), *pools.index.values()]
        for tensor in (*tensors, pools.scratch):
            tensor.fill_(torch.nan)
        assert_same(engine.generate(PROMPTS[:3], MIXED[:3]), alone[:3])  # three rows in a bucket of four
        assert all(tensor[0].isnan().all() for tensor in tensors)


def test_the_scratch_budget_bounds_the_buffer_and_changes_nothing(model):
    prompts, params = random_prompts(900, 700, 800), SamplingParams(max_tokens=2, logprobs=True, prompt_logprobs=True)
    with model.engine() as roomy, model.engine("indexer.scratch_mb=1") as tight:
        assert_same(tight.generate(prompts, params), roomy.generate(prompts, params))
        assert tight.stats()["memory"]["score scratch"] <= 10**6 < roomy.stats()["memory"]["score scratch"]


def test_the_printed_capacity_is_what_fits(model, capsys):
    with model.engine("cache.tokens=500") as engine:
        assert "capacity 512 tokens" in capsys.readouterr().err
        [output] = engine.generate(random_prompts(500), SamplingParams(max_tokens=12))
        assert len(output.token_ids) == 12
        with pytest.raises(DsaError, match=r"can never fit.*512 tokens of the cache"):
            engine.generate(random_prompts(500), SamplingParams(max_tokens=13))
        engine.generate(random_prompts(*[100] * 4), SamplingParams(max_tokens=28))
        assert engine.stats()["preemptions"] == 0
        memory = json.loads(json.dumps(engine.stats()))["memory"]
        assert (memory["latent cache"], memory["index cache"]) == (2 * 576 * (44 + 12) * 4, 2 * 576 * 24 * 4)


@pytest.mark.parametrize("seed", range(3))
def test_requests_join_and_abort_at_any_time(model, alone, seed):
    chance, streams, aborted = random.Random(seed), [], set()
    with model.engine("cache.tokens=320", "scheduler.chunk_tokens=40", "scheduler.max_requests=3") as engine:
        for prompt, params in zip(PROMPTS, MIXED, strict=True):
            generation = engine.submit(prompt, params)
            streams.append((generation, iter(generation)))
            for _ in range(chance.randrange(25)):
                next(chance.choice(streams)[1], None)
            if chance.random() < 0.5:
                aborted.add(victim := chance.randrange(len(streams)))
                streams[victim][0].abort()
        for index, ((generation, _), wanted) in enumerate(zip(streams, alone, strict=True)):
            output = generation.result()
            assert output.token_ids == wanted.token_ids[: len(output.token_ids)]
            assert output.finish_reason == ("length" if len(output.token_ids) == 80 else "abort")
            assert output.finish_reason == "length" or index in aborted
        assert_idle(engine)


def test_threads_share_an_engine(model, alone):
    with model.engine() as engine, ThreadPoolExecutor(3) as pool:
        assert_same(pool.map(lambda prompt, params: engine.generate([prompt], params)[0], PROMPTS, MIXED), alone)
        assert engine.stats()["decode_steps"] < 79 * len(PROMPTS)


def test_an_interrupted_step_leaves_the_engine_usable(model, alone, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with model.engine() as engine:
        bystander = engine.submit([1, 2])
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(engine._core.runner.round, "function", interrupt)
            engine.generate(PROMPTS, MIXED)
        for wait in (bystander.result, lambda: list(bystander)):
            with pytest.raises(RuntimeError, match=r"A step failed .* KeyboardInterrupt"):
                wait()
        assert_idle(engine)
        assert_same(engine.generate(PROMPTS[:1], MIXED[:1]), alone[:1])


def test_an_interrupt_in_the_scheduler_is_not_spoilt_by_another_threads_abort(model, monkeypatch):
    with model.engine() as engine:
        generation = engine.submit([1, 2])

        def interrupt(request, status):  # the request has left the queue, and is not yet running
            monkeypatch.undo()
            engine._core.abort_request(request.id)
            raise KeyboardInterrupt

        monkeypatch.setattr("dsa_runtime.scheduler.request.Request.change_status", interrupt)
        with pytest.raises(KeyboardInterrupt):
            generation.result()
        assert_idle(engine)


@pytest.mark.parametrize("after_adding", [False, True])
def test_an_interrupt_while_prompts_are_queued_leaves_none_behind(model, monkeypatch, after_adding):
    with model.engine() as engine:
        add_request = engine._core.add_request

        def interrupt_the_third(request):
            if list(request.prompt) != [3] or after_adding:
                add_request(request)
            if list(request.prompt) == [3]:
                raise KeyboardInterrupt

        monkeypatch.setattr(engine._core, "add_request", interrupt_the_third)
        with pytest.raises(KeyboardInterrupt):
            engine.generate([[1], [2], [3], [4]])
        assert_idle(engine)


def test_stops_at_every_position(model, alone):
    tokens = alone[1].token_ids
    with model.engine() as engine:
        for count in range(1, 7):
            # More stop tokens than the device's table holds, so the host must catch some of them.
            others = [token for token in range(211) if token not in tokens[:count]][: 40 * (count % 2)]
            stop = replace(MIXED[1], stop_token_ids=[*others, tokens[count - 1]])
            stopped, cut = engine.generate([PROMPTS[1]] * 2, [stop, replace(MIXED[1], max_tokens=count)])
            assert (stopped.token_ids, stopped.finish_reason) == (tokens[: tokens.index(tokens[count - 1]) + 1], "stop")
            assert (cut.token_ids, cut.finish_reason, cut.rounds) == (tokens[:count], "length", count - 1)
            assert_idle(engine)


def test_top_logprobs_are_the_oracles(model):
    with model.engine() as engine:
        [output] = engine.generate(PROMPTS[:1], SamplingParams(max_tokens=3, top_logprobs=4, temperature=2, seed=0))
    best = model.logprobs(PROMPTS[0] + output.token_ids[:-1])[-3:].topk(4)
    for found, tokens, values in zip(output.top_logprobs, best.indices.tolist(), best.values.tolist(), strict=True):
        assert list(found) == tokens
        assert list(found.values()) == pytest.approx(values, abs=1e-3)


def test_samples_follow_the_oracles_distribution(model):
    params = [SamplingParams(max_tokens=1, temperature=0.7, top_k=5, seed=seed) for seed in range(1500)]
    with model.engine() as engine:
        drawn = torch.tensor([output.token_ids[0] for output in engine.generate([[3, 5]] * len(params), params)])
        unseeded = engine.generate([[3, 5]] * 2, SamplingParams(max_tokens=20, temperature=1))
    best = model.logprobs([3, 5])[-1].topk(5)
    shares = (drawn[:, None] == best.indices).float().mean(0)
    torch.testing.assert_close(shares, (best.values / 0.7).softmax(0), atol=0.04, rtol=0)
    assert torch.isin(drawn, best.indices).all()
    assert unseeded[0].token_ids != unseeded[1].token_ids


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        ([[1], []], {}, r"prompts\[1\]: The prompt is empty"),
        ([""], {}, "The prompt is empty"),
        ([[1, 211]], {}, "token id 211, out of the range 0 to 210"),
        ([[-1]], {}, "token id -1"),
        ([[1, 2.5]], {}, r"token_ids\[1\] must be an integer"),
        ([[1]], {"stop_token_ids": [999]}, "stop_token_ids holds the token id 999"),
        ([[1] * 990], {"max_tokens": 11}, "can never fit.*1000 tokens of the model's context"),
        (["text"], {}, "no tokenizer"),
        ([[1]], {"stop": "x"}, "stop strings need a tokenizer"),
        ("text", {}, "a list of prompts"),
        ([1, 2], {}, "A prompt is text, a list of token ids"),
        ([[1]], {"temperature": -1}, "temperature must be at least 0"),
        ([[1]], {"temperature": float("nan")}, "temperature must be a finite number"),
        ([[1]], {"top_p": 0}, "top_p must be above 0"),
        ([[1]], {"max_tokens": 0}, "max_tokens must be between 1"),
        ([[1]], {"logprobs": 5}, "logprobs must be true or false"),
        ([[1]], {"max_token": 5}, "Did you mean max_tokens"),
    ],
)
def test_a_bad_request_is_named_and_harms_no_other(model, alone, prompts, params, cause):
    with model.engine() as engine:
        running = engine.submit(PROMPTS[2], replace(MIXED[2], max_tokens=5))
        next(iter(running))
        with pytest.raises(DsaError, match=cause):
            engine.generate(prompts, SamplingParams(**params))
        assert running.result().token_ids == alone[2].token_ids[:5]


def test_leaving_a_stream_aborts_it(model):
    with model.engine() as engine:
        with engine.submit([1, 2, 3]) as generation:
            next(iter(generation))
        assert generation.result().finish_reason == "abort"
        assert_idle(engine)


def test_the_callers_modes_do_not_leak_in(model, alone):
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.autocast(kind), torch.inference_mode(), torch.device(kind), model.engine() as engine:
        assert_same(engine.generate(PROMPTS[:1], MIXED[:1]), alone[:1])


def test_closing_aborts_what_runs(model):
    with model.engine() as engine:
        generation = engine.submit([1, 2, 3])
    assert generation.result().finish_reason == "abort"
    for prompts in [[1]], []:
        with pytest.raises(DsaError, match="closed"):
            engine.generate(prompts)
