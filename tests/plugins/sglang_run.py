"""Runs 7 layers of a GLM-5.2 rank in all of SGLang on a GPU, and writes what it saw to FOLDER/seen.json.

    python -m tests.plugins.sglang_run ARM SPEC FOLDER

| Arm | What runs |
|---|---|
| plain | SGLang |
| control | SGLang with another attention backend in prefill |
| plugin | SGLang with the plugin |
| shadowed | SGLang without graphs. Each call that the plugin takes also runs SGLang's code, and the two are compared |
"""

import gzip
import json
import random
import sys
from functools import partial, wraps
from inspect import signature
from pathlib import Path

import torch

from tests.benchmarks.whole_rank import peer, peer_with_plugin
from tests.benchmarks.whole_rank.load import VOCAB
from tests.tensors import error

LAYERS = 7
PROMPT_TOKENS = 5000  # well past index_topk
SCORED_TOKENS = 256
SHORT_PROMPT_TOKENS = 45


def difference(ours, theirs):
    if isinstance(ours, tuple):  # the prologue's queries and gates
        return error(ours[0].float() * ours[1], theirs[0].float() * theirs[1])
    if ours.dtype == torch.int32:
        pairs = list(zip(ours, theirs, strict=True))[-16:]
        return max(1 - torch.isin(mine, other).float().mean().item() for mine, other in pairs)
    return error(ours, theirs)


def run_shadowed_scheduler(log, *arguments, **keywords):
    from dsa_runtime.plugins.hooks import Hook

    around = Hook.around

    def shadowing(hook, original):
        hooked = around(hook, original)

        @wraps(original)
        def both(*arguments, **keywords):
            theirs = original(*arguments, **keywords)
            theirs = theirs if isinstance(theirs, tuple) else theirs.clone()  # both may write to one buffer
            hook.has_replaced = False
            ours = hooked(*arguments, **keywords)
            named = signature(original).bind(*arguments, **keywords).arguments
            layer = named["layer"].layer_id if "layer" in named else named["layer_id"]
            if hook.has_replaced and log.exists():
                rows = len(ours[0] if isinstance(ours, tuple) else ours)
                with log.open("a") as file:
                    print(json.dumps([hook.target.name, layer, rows, difference(ours, theirs)]), file=file)
            return ours

        return both

    Hook.around = shadowing
    peer.run_scheduler(*arguments, **keywords)


def start(arm, spec, folder):
    if arm == "plain":
        return peer.Rank(spec, folder, layers=LAYERS)
    if arm == "control":
        return peer.Rank(spec, folder, layers=LAYERS, dsa_prefill_backend="flashmla_sparse")
    if arm == "plugin":
        return peer_with_plugin.Rank(spec, folder, layers=LAYERS)
    scheduler = partial(run_shadowed_scheduler, folder / "calls.jsonl")
    return peer_with_plugin.Rank(spec, folder, layers=LAYERS, scheduler=scheduler, disable_cuda_graph=True)


def logprobs(engine, prompts):
    """For each prompt, (logprob, token) of its last tokens and then of 16 greedy ones."""
    outputs = engine.generate(
        input_ids=prompts,
        sampling_params={"max_new_tokens": 16, "ignore_eos": True, "temperature": 0},
        return_logprob=True,
        logprob_start_len=PROMPT_TOKENS - SCORED_TOKENS,
    )
    reports = [output["meta_info"] for output in outputs]
    return [report["input_token_logprobs"][1:] + report["output_token_logprobs"] for report in reports]


def kernels_in_graphs(rank, prompt, folder):
    rank.engine.start_profile(output_dir=str(folder), activities=["CPU", "GPU"], with_stack=False)
    rank.generate([prompt], 16, {})
    rank.engine.stop_profile()
    [path] = folder.glob("*.trace.json.gz")
    events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    launches = {event["args"]["correlation"] for event in events if "GraphLaunch" in event.get("name", "")}
    kernels = [event for event in events if event.get("cat") == "kernel"]
    return sorted({kernel["name"] for kernel in kernels if kernel["args"]["correlation"] in launches})


def main(arm, spec, folder):
    chance = random.Random(0)
    prompts = [chance.choices(range(VOCAB // 20, VOCAB), k=PROMPT_TOKENS) for _ in range(8)]
    rank = start(arm, spec, folder)
    log = folder / "calls.jsonl"
    log.touch()  # the calls so far were SGLang's warm-up
    try:
        seen = {"logprobs": logprobs(rank.engine, prompts), "short_prompt_tokens": SHORT_PROMPT_TOKENS}
        for short_prompt in prompts[1][-SHORT_PROMPT_TOKENS:], prompts[0] + prompts[1][:300]:  # the second is a turn
            rank.generate([short_prompt], 1, {})
        seen["calls"] = [json.loads(line) for line in log.read_text().splitlines()]
        if arm in ("plain", "plugin"):
            seen["kernels"] = kernels_in_graphs(rank, prompts[0], folder)
        (folder / "seen.json").write_text(json.dumps(seen))
    finally:
        rank.close()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
