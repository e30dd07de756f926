"""Made-up work for the parts of a step that lie outside its graph."""

from msgspec.structs import replace

from dsa_runtime.config.sampling_params import MAX_TOP_LOGPROBS
from dsa_runtime.scheduler.output import LogitsSettings, NewRequest, PrefillChunk

ENTRY = 1  # a real request overwrites all of it when it is admitted


def made_up_requests() -> list[NewRequest]:
    """One whose logits are processed, and then a plain one in its place."""
    plain = NewRequest(
        ENTRY, max_length=1, stop_tokens=[], temperature=0, top_p=1, top_k=0, min_p=0, seed=0, top_logprobs=0
    )
    logits = LogitsSettings(
        logit_bias={0: 1},
        repetition_penalty=1,
        frequency_penalty=0,
        presence_penalty=0,
        min_length=0,
        stop_tokens=[0],
        prompt_tokens=[0],
        output_tokens=[0],
        is_constrained=False,
    )
    return [replace(plain, logits=logits), plain]


def made_up_chunks() -> list[PrefillChunk]:
    """One scored row, with and without the likeliest tokens."""
    return [PrefillChunk(ENTRY, 0, [0], 0, scored_rows=1, top_logprobs=count) for count in (0, 1, MAX_TOP_LOGPROBS)]
