"""Turns the fields of an HTTP call into the engine's requests: `n` for each prompt."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from dsa_runtime.config.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from dsa_runtime.config.schema import Between, check
from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.errors import TooLong, blame
from dsa_runtime.scheduler.messages import EngineCoreRequest
from dsa_runtime.serve.defaults import sampling_defaults
from dsa_runtime.serve.fields import IGNORED, MAX_NAME_LENGTH, read_fields, require_neutral
from dsa_runtime.serve.formats import PEERS_READERS, format_settings, grammar_blamed_on, read_format
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.text.chat.tool_grammar import ToolGrammar

MAX_STOPS = 16  # each stop string is searched for at every token
MAX_STOP_LENGTH = 256
MAX_N = 128
MAX_CHOICES = 256  # `n` for each prompt
MAX_PROMPT_TOKENS = 2**21  # of all choices together, since each request has a copy of its prompt
MAX_ECHOED_LOGPROBS = 2**18  # of all choices together, since each takes microseconds to write out
COMPLETION_MAX_TOKENS = 16  # OpenAI's default

# The fields that the routes read. Every route passes those in SAMPLING on to `SamplingParams`.
PENALTIES = "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias"
STOPPING = "stop", "stop_token_ids", "ignore_eos", "min_tokens"
SAMPLING = "temperature", "top_p", "top_k", "min_p", "seed", *PENALTIES, *STOPPING
SHARED = *SAMPLING, *PEERS_READERS, "model", "stream", "cache_salt", "kv_transfer_params"
COMMON = *SHARED, "max_tokens", "n", "logprobs", "stream_options", "response_format"  # to both kinds of completions
COMPLETION = *COMMON, "prompt", "echo", "add_special_tokens"
STREAM_OPTIONS = "include_usage", "continuous_usage_stats"


@dataclass(frozen=True)
class Echo:
    """A prompt as its choices repeat it."""

    text: str
    hidden_characters: int  # of the special tokens that the tokenizer put before the text


@dataclass(frozen=True)
class Call:
    """One HTTP call: its requests, and how to answer."""

    requests: list[EngineCoreRequest]  # one for each choice; those of a prompt are neighbours
    stream: bool
    stream_usage: bool
    usage_in_each_chunk: bool = False
    tools: dict[str, Mapping[str, Any]] = field(default_factory=dict)  # the schema of each one's parameters, by name
    tool_grammar: ToolGrammar | None = None  # if one binds the reply
    n: int = 1  # the choices for each prompt
    echoes: tuple[Echo, ...] = ()  # one for each prompt, or none
    prompt_only: bool = False  # max_tokens=0: the engine always samples a token, and the answer leaves it out
    kv_transfer_params: object = None  # as it was given; the server's role reads it
    ignored_fields: tuple[str, ...] = ()


def sampling_params(given: Mapping[str, Any], **more: Any) -> SamplingParams:
    """The sampling parameters that all routes share, with `more` that a route has read itself."""
    chosen: dict[str, Any] = {"temperature": 1.0} | {key: given[key] for key in SAMPLING if key in given}
    if chosen.get("stop") == "":
        del chosen["stop"]
    if chosen.get("top_p") == 0:  # OpenAI's way to ask for the likeliest token
        chosen |= {"top_p": 1.0, "temperature": 0.0}
    _require_few_stops(chosen.get("stop"))
    return SamplingParams(**chosen, **more)


def make_call(given: Mapping[str, Any], requests: list[EngineCoreRequest]) -> Call:
    """The call for a body's fields, and for one request for each of its prompts."""
    options = check("stream_options", given.get("stream_options", {}), dict)
    unknown_options = [f"stream_options.{name[:MAX_NAME_LENGTH]}" for name in options if name not in STREAM_OPTIONS]

    n = _choices_per_prompt(given)
    _require_few_tokens(n * sum(len(request.prompt) for request in requests))
    namespace = check("cache_salt", given.get("cache_salt"), str | None)
    return Call(
        requests=[_choice_request(request, index, namespace) for request in requests for index in range(n)],
        stream=check("stream", given.get("stream", False), bool),
        stream_usage=_stream_option(options, "include_usage"),
        usage_in_each_chunk=_stream_option(options, "continuous_usage_stats"),
        n=n,
        kv_transfer_params=given.get("kv_transfer_params"),
        ignored_fields=(*given.get(IGNORED, ()), *unknown_options),
    )


def completion(body: bytes, inputs: InputProcessor, model: str) -> Call:
    """A call to /v1/completions."""
    given = read_fields(body, COMPLETION, model)
    require_neutral("add_special_tokens", given.get("add_special_tokens"), [True])
    n = _choices_per_prompt(given)
    prompts = _prompts(given.get("prompt"), n)
    echo = check("echo", given.get("echo", False), bool)
    max_tokens = check("max_tokens", given.get("max_tokens", COMPLETION_MAX_TOKENS), Annotated[int, Between(0)])
    alternatives = _alternatives(given.get("logprobs"))
    wanted = read_format(given)
    params = sampling_params(
        sampling_defaults(inputs) | given,
        max_tokens=max(max_tokens, 1),
        logprobs=alternatives is not None,
        top_logprobs=alternatives or 0,
        prompt_logprobs=echo and alternatives is not None,
        **format_settings(wanted),
    )

    requests = []
    prompt_tokens = 0
    for place, prompt in prompts.items():
        with blame(place), grammar_blamed_on(wanted):
            request = inputs.process(_text_or_ids(prompt, inputs.shapes.max_positions), params)
        prompt_tokens += n * len(request.prompt)
        _require_few_tokens(prompt_tokens)
        requests.append(request)

    if params.prompt_logprobs:
        _require_few_logprobs(prompt_tokens * (1 + params.top_logprobs))
        requests = [replace(request, prompt_top_logprobs=params.top_logprobs) for request in requests]
    echoes = tuple(map(_echo, prompts.values(), requests)) if echo else ()
    return replace(make_call(given, requests), echoes=echoes, prompt_only=max_tokens == 0)


def _stream_option(options: Mapping[str, Any], name: str) -> bool:
    return check(f"stream_options.{name}", options.get(name) or False, bool)


def _choices_per_prompt(given: Mapping[str, Any]) -> int:
    return check("n", given.get("n", 1), Annotated[int, Between(1, MAX_N)])


def _choice_request(request: EngineCoreRequest, index: int, namespace: str | None) -> EngineCoreRequest:
    """The request for one of a prompt's choices. Without a seed, the scheduler draws one for each request."""
    params = request.params
    if params.seed is not None and index > 0:
        params = replace(params, seed=params.seed + index)
    return replace(request, params=params, namespace=namespace)


def _alternatives(logprobs: object) -> int | None:
    """How many of the likeliest tokens a completion's `logprobs` asks for, or None if it asks for no logprobs."""
    if logprobs is None or logprobs is False:
        return None
    return check("logprobs", logprobs, Annotated[int, Between(0, MAX_TOP_LOGPROBS)])


def _prompts(prompt: object, n: int) -> dict[str, object]:
    """The one or several prompts in the field `prompt`, under the names that errors give them."""
    if not isinstance(prompt, str | list):
        raise Refusal(400, "prompt must be text, a list of token ids, or a list of either.", "prompt")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if not is_batch:
        return {"prompt": prompt}
    if len(prompt) * n > MAX_CHOICES:
        raise Refusal(400, f"prompt takes at most {MAX_CHOICES // n} prompts with n={n}.", "prompt")
    return {f"prompt[{number}]": each for number, each in enumerate(prompt)}


def _text_or_ids(prompt: object, max_positions: int) -> str | tuple[int, ...] | list[int]:
    """One prompt, checked. Too many ids are refused unread."""
    if isinstance(prompt, str):
        return prompt
    if isinstance(prompt, list):
        if len(prompt) > max_positions:
            raise TooLong(f"The request can never fit: {len(prompt):,} ids exceed the model's {max_positions} tokens.")
        if all(type(token) is int for token in prompt):  # far quicker than `check`
            return prompt
    return check("ids", prompt, tuple[int, ...])


def _echo(prompt: object, request: EngineCoreRequest) -> Echo:
    assert request.tokenizer is not None
    decoded = request.tokenizer.backend.decode(request.prompt, skip_special_tokens=False)
    if not isinstance(prompt, str):
        return Echo(decoded, hidden_characters=0)
    return Echo(prompt, hidden_characters=len(decoded) - len(prompt) if decoded.endswith(prompt) else 0)


def _require_few_stops(stop: object) -> None:
    stops = stop if isinstance(stop, list) else [stop]
    if len(stops) > MAX_STOPS or any(isinstance(text, str) and len(text) > MAX_STOP_LENGTH for text in stops):
        raise Refusal(400, f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.", "stop")


def _require_few_tokens(count: int) -> None:
    if count > MAX_PROMPT_TOKENS:
        limit = f"The prompts of a call's choices may have at most {MAX_PROMPT_TOKENS:,} tokens together."
        raise Refusal(400, f"{limit} Send fewer prompts, or lower n.")


def _require_few_logprobs(count: int) -> None:
    if count > MAX_ECHOED_LOGPROBS:
        limit = f"echo gives at most {MAX_ECHOED_LOGPROBS:,} logprobs in a call, not {count:,}."
        raise Refusal(400, f"{limit} Send fewer prompts, or lower logprobs.", "echo")
