"""What the embedded model is asked on several ranks, and how its answers are held to one rank's."""

from contextlib import contextmanager
from dataclasses import replace
from statistics import fmean

from dsa_runtime import Engine, SamplingParams
from tests.demo import held_out_prompts

SAMPLED = SamplingParams(max_tokens=12, temperature=0.8, seed=0, logprobs=True, ignore_eos=True)
SCORED = SamplingParams(max_tokens=1, prompt_logprobs=True)


@contextmanager
def one_rank_engines():
    """Engines of one rank, on the tuned kernels and in float32."""
    small = "spec=none", "scheduler.max_requests=4", "cache.prefix=false"
    with Engine.from_overrides(small) as tuned, Engine.from_overrides([*small, "model.dtype=float32"]) as exact:
        yield tuned, exact


def distance(these, those):
    return fmean(abs(this - that) for this, that in zip(these, those, strict=True))


def converse(engine):
    """Prompts that arrive while another decodes, and then a prefix hit. Returns the texts and their logprobs."""
    first, second, third = held_out_prompts(engine, 3, 301)
    prompts = [first, second, third[:3], first[:200] + third[:20]]
    scored = replace(SAMPLED, prompt_logprobs=True)
    generations = [engine.submit(first, replace(scored, max_tokens=24))]
    deltas = iter(generations[0])
    next(deltas), next(deltas)
    assert engine.stats()["running"] == 1
    generations += [engine.submit(prompt, scored) for prompt in prompts[1:3]]
    outputs = [generation.result() for generation in generations]
    [hit] = engine.generate(prompts[3:], SAMPLED)
    assert hit.cached_tokens >= 199
    texts = [prompt + output.token_ids for prompt, output in zip(prompts, [*outputs, hit], strict=True)]
    return texts, [*(output.prompt_logprobs + output.logprobs for output in outputs), hit.logprobs]


def assert_within_rounding(texts, logprobs, one_rank):
    """The yardstick is how far one rank's own roundings take it from float32, on the same tokens."""
    found = [value for row in logprobs for value in row]
    tuned, exact = (
        [
            value
            for row, output in zip(logprobs, engine.generate(texts, SCORED), strict=True)
            for value in output.prompt_logprobs[-len(row) :]
        ]
        for engine in one_rank
    )
    rounding = distance(tuned, exact)
    print(f"from one rank {distance(found, tuned):.4f}, from float32 {distance(found, exact):.4f} of {rounding:.4f}")
    assert distance(found, tuned) < 1.5 * rounding  # two independent roundings lie 1.41 times as far apart
    assert distance(found, exact) < 1.25 * rounding
    ends = [sum(map(len, logprobs[: count + 1])) for count in range(len(logprobs))]
    decoded = [place for end in ends for place in range(end - SAMPLED.max_tokens, end)]
    assert distance(*([row[place] for place in decoded] for row in (found, exact))) < 2.5 * rounding  # few, so noisy


def assert_one_launch_on_two_streams(stats):
    print(stats["streams"], stats["path"])
    assert stats["path"]["kernels"].startswith("tuned") and stats["path"]["graphs"] == "captured"
    assert stats["launches_per_round"] == 1
    assert stats["streams"]["round"] in (1, 2)
