"""Checks on the running engine."""

import math
from contextlib import ExitStack
from itertools import groupby

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.config.sampling_params import SamplingParams
from dsa_runtime.memory.ledger import format_bytes
from dsa_runtime.memory.paging import PAGE
from dsa_runtime.models.indexer import Indexer
from dsa_runtime.models.pooled import PooledIndexer
from dsa_runtime.parallel.all_reduce_choice import Choice
from dsa_runtime.tools.corpus import source_tokens
from dsa_runtime.tools.doctor.check import Failed, NotRun
from dsa_runtime.tools.doctor.writers import attentions
from dsa_runtime.tools.driver import Driver

NEW_TOKENS = 32
STUCK = 16  # repeats of one token


def stream_bound(driver: Driver) -> str:
    """Check the streams. An engine that exceeds their bound starts only where NCCL's settings are the user's."""
    stats = driver.core.stats()
    most = driver.core.config.settings.graphs.max_streams
    if "not measured" in stats["streams"].values():
        captured = driver.core.config.execution.captured
        raise NotRun("another profiler holds CUPTI" if captured else f"graphs are {stats['path']['graphs']}")
    counts = ", ".join(f"{region} {count}" for region, count in stats["streams"].items())
    detail = f"{counts}; at most {most} are allowed"
    if max(stats["streams"].values()) > most:
        raise Failed(detail)
    return detail


def all_reduce(choice: Choice) -> str:
    """Report the trial of the fused all-reduce, which the engine made as it started."""
    if choice.results == "wrong":
        raise Failed(choice.description)
    return f"the fused all-reduce has the bits of NCCL's shares, summed by rank; {choice.description}"


def generation(driver: Driver) -> str:
    """Generate past `index_topk`, and check the tokens and what each indexer selected."""
    k = driver.core.config.shapes.indexer.top_k
    room = driver.core.capacity.max_context - NEW_TOKENS
    if (length := min(2 * k, room)) <= k + 1:
        raise NotRun(f"a request holds {room + NEW_TOKENS} tokens, which leaves no prompt past index_topk={k}")
    pool = driver.core.config.shapes.indexer.pool
    picked: dict[int, tuple[Tensor, Tensor]] = {}

    def note(indexer: Indexer | PooledIndexer, arguments: tuple, selection: Tensor) -> None:
        """Keep the selection of the prompt's last row, of those that this rank computes."""
        [batch] = (argument for argument in arguments if isinstance(argument, Batch))
        row = batch.prefix_lens.argmax()
        seen = int(batch.prefix_lens[row])
        if indexer.layer not in picked and seen > max(length - driver.core.config.layout.cp, k):
            positions = torch.arange(seen, device=selection.device)
            slots = batch.page_table[batch.requests[row], positions // PAGE] * PAGE + positions % PAGE
            picked[indexer.layer] = selection[row], slots

    driver.core.flush_cache()
    indexers = {attention.layer: attention.indexer for attention in attentions(driver) if attention.indexer is not None}
    prompt = source_tokens(driver.core.inputs, length)
    with driver.core.executor.uncaptured(), ExitStack() as hooks:  # no hook fires in a graph
        for indexer in indexers.values():
            hooks.enter_context(indexer.register_forward_hook(note))
        driver.generate([prompt], SamplingParams(max_tokens=1))
    driver.core.flush_cache()
    params = SamplingParams(max_tokens=NEW_TOKENS, temperature=0.8, seed=0, ignore_eos=True, prompt_logprobs=True)
    [output] = driver.generate([prompt], params)  # it refuses NaN logits itself
    if not all(map(math.isfinite, output.prompt_logprobs or ())):
        raise Failed("the prompt's logprobs are not all finite")
    repeats, token = max((len(list(run)), token) for token, run in groupby(output.token_ids))
    if repeats >= STUCK:
        raise Failed(f"token {token} is stuck: it came {repeats} times in a row")
    for layer in indexers:
        selection, visible = picked[layer]
        chosen = torch.isin(visible[: len(visible) // pool * pool], selection)  # an open pool is always taken
        if int(chosen.sum()) != k:
            raise Failed(f"layer {layer} selected {int(chosen.sum())} of {len(visible)} visible keys, and not {k}")
        if chosen[:k].all() or chosen[-k:].all():
            raise Failed(f"layer {layer} selected just the first or the last {k} keys, as if it had no scores")
    return f"{NEW_TOKENS} tokens after {length:,}, finite and not stuck; every indexer picked {k:,} keys"


def memory(driver: Driver) -> str:
    stats = driver.core.stats()
    if stats["memory_warnings"]:
        raise Failed("; ".join(stats["memory_warnings"]))
    steady = stats["memory_phases"]["steady"]
    rest = "" if steady["unexplained"] is None else f"; the driver holds {format_bytes(steady['unexplained'])} more"
    return f"the ledger has {format_bytes(steady['ledger'])}, and all of the model's tensors{rest}"
