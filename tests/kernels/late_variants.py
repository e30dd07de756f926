"""Starts a dry rank with the overrides in the arguments, runs random steps, and prints the variants that came late."""

from tests.kernels import dry_hopper  # isort: skip

import json
import random
import sys

from dsa_runtime.scheduler.output import JointPass, PrefillChunk, SchedulerOutput


def any_size(chance, most):
    """Each order of magnitude is equally likely."""
    return min(int((most + 1) ** chance.random()), most)


def random_step(chance, runner):
    settings = runner.config.settings.scheduler
    max_context = runner.capacity.max_context
    rows = any_size(chance, settings.chunk_tokens)
    prompts = any_size(chance, min(rows, settings.max_requests)) if chance.random() < 0.4 else 1
    ends = [*sorted(chance.sample(range(1, rows), prompts - 1)), rows]
    longest = max(any_size(chance, max_context), rows) if chance.random() < 0.2 else chance.randint(rows, max_context)
    longest = max(longest >> chance.randrange(9), rows)
    scores = chance.random() < 0.2

    chunks = []
    for entry, (first, end) in enumerate(zip([0, *ends], ends, strict=False), start=1):
        length = end - first
        next_token = chance.choice([None, None, 5])
        scored_rows = chance.randrange(length + 1) if scores else 0
        top_logprobs = chance.choice([0, 5])
        chunks.append(PrefillChunk(entry, longest - length, [0] * length, next_token, scored_rows, top_logprobs))
    decode = list(range(prompts + 1, 1 + chance.randint(prompts, settings.max_requests)))
    width = chance.choice(runner.config.speculative.widths or [0])
    step = SchedulerOutput(decode=decode, max_seq_len=any_size(chance, max_context), width=width, prefill=chunks)
    if decode and chance.random() < 0.2:
        step.prefill = []
    step.joint = JointPass.of([step], processes_logits=chance.random() < 0.2)
    return step


def main(steps, overrides):
    variants = dry_hopper.list_instead_of_compiling()
    runner = dry_hopper.dry_runner(overrides)
    with runner.model.abridged():
        for region in runner.regions:
            region.run_every_bucket()
    runner._warm_up()

    chance = random.Random(0)
    warm = set(variants)
    late = {}
    for _ in range(steps):
        step = random_step(chance, runner)
        runner.launch(step)
        for name, key in variants - warm:
            sizes = [(len(chunk.tokens), chunk.end, chunk.scored_rows) for chunk in step.prefill]
            late.setdefault(f"{name} {key}", f"{len(sizes)} chunks of {sum(size[0] for size in sizes)}: {sizes[:3]}")
    graphs = sum(len(region.buckets()) for region in runner.regions)
    print(json.dumps({"graphs": graphs, "warm": len(warm), "late": late}, indent=1))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
