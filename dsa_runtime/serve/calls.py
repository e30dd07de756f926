"""Checks the JSON body of an HTTP call, and turns it into the engine's requests: one for each prompt."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from dsa_runtime.config.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from dsa_runtime.config.schema import Between, check
from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.errors import blame
from dsa_runtime.scheduler.messages import EngineCoreRequest

MAX_STOPS = 16  # each stop string is searched for at every token
MAX_STOP_LENGTH = 256
MAX_PROMPTS = 256
# The parameters that the routes take.
SAMPLING = "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos"
COMMON = *SAMPLING, "model", "max_tokens", "logprobs", "stream", "stream_options", "cache_salt"
LABELS = "user", "safety_identifier", "prompt_cache_key"  # they change no answer
# Parameters that are not built, with the value that asks for nothing.
NEUTRAL: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "echo": False,
    "store": False,
    "logit_bias": {},
    "metadata": {},
    "suffix": "",
    "modalities": ["text"],
    "service_tier": "auto",
    "response_format": {"type": "text"},
    "parallel_tool_calls": True,
    "functions": [],
    "function_call": "none",
}
Alternatives = Annotated[int, Between(0, MAX_TOP_LOGPROBS)]


class Refusal(Exception):
    """An error answer: its HTTP status, and the `param` and `code` of OpenAI's error object."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


@dataclass(frozen=True)
class Call:
    """One HTTP call: its requests, and how to answer."""

    requests: list[EngineCoreRequest]
    stream: bool
    stream_usage: bool
    thinking: bool = False  # the prompt has opened the reasoning
    tools: dict[str, Mapping[str, Any]] = field(default_factory=dict)  # the schema of each one's parameters, by name


def _is_neutral(key: str, value: object) -> bool:
    if key == "service_tier" and value == "default":
        return True
    return key in NEUTRAL and value == NEUTRAL[key]


def read_fields(body: bytes, known: tuple[str, ...], model: str) -> dict[str, Any]:
    """The parameters in a body, without those that are null. Any that is not `known` must ask for nothing."""
    try:
        given = check("The body", json.loads(body), dict)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from error
    given = {key: value for key, value in given.items() if value is not None}
    if not given.get("tools"):
        given.pop("parallel_tool_calls", None)
    for key, value in given.items():
        if key not in known + LABELS and not _is_neutral(key, value):
            remedy = f"Leave it out, or set it to {json.dumps(NEUTRAL[key])}" if key in NEUTRAL else "Leave it out"
            raise Refusal(400, f"{key[:100]} is not supported. {remedy}.", key[:100], "unsupported_parameter")
    if (name := check("model", given.get("model", model), str)) != model:
        raise Refusal(404, f"The model {name[:100]} is not served here; {model} is.", "model", "model_not_found")
    return given


def sampling_params(given: Mapping[str, Any], **more: Any) -> SamplingParams:
    """The sampling parameters that both routes share, with `more` from the route's own."""
    chosen: dict[str, Any] = {"temperature": 1.0} | {key: given[key] for key in SAMPLING if key in given}
    if chosen.get("stop") == "":
        del chosen["stop"]
    if chosen.get("top_p") == 0:  # OpenAI's way to ask for the likeliest token
        chosen |= {"top_p": 1.0, "temperature": 0.0}
    params = SamplingParams(**chosen, **more)
    stops = params.stop or ()
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise Refusal(400, f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.", "stop")
    return params


def make_call(given: Mapping[str, Any], requests: list[EngineCoreRequest]) -> Call:
    options = check("stream_options", given.get("stream_options", {}), dict)
    usage = check("stream_options.include_usage", options.pop("include_usage", None) or False, bool)
    for key, value in options.items():
        if value:
            raise Refusal(400, f"stream_options.{key[:100]} is not supported. Leave it out.", "stream_options")
    namespace = check("cache_salt", given.get("cache_salt"), str | None)
    requests = [replace(request, namespace=namespace) for request in requests]
    return Call(requests, check("stream", given.get("stream", False), bool), usage)


def _prompts(prompt: object) -> dict[str, object]:
    """The one or several prompts in the parameter `prompt`, under the names that errors give them."""
    if not isinstance(prompt, str | list):
        raise Refusal(400, "prompt must be text, a list of token ids, or a list of either.", "prompt")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    if not is_batch:
        return {"prompt": prompt}
    if len(prompt) > MAX_PROMPTS:
        raise Refusal(400, f"prompt takes at most {MAX_PROMPTS} prompts.", "prompt")
    return {f"prompt[{number}]": each for number, each in enumerate(prompt)}


def completion(body: bytes, inputs: InputProcessor, model: str) -> Call:
    """A call to /v1/completions."""
    given = read_fields(body, (*COMMON, "prompt"), model)
    prompts = _prompts(given.get("prompt"))
    logprobs = given.get("logprobs")
    alternatives = None if logprobs is False else check("logprobs", logprobs, Alternatives | None)
    params = sampling_params(
        given, max_tokens=given.get("max_tokens", 16), logprobs=alternatives is not None, top_logprobs=alternatives or 0
    )
    requests = []
    for place, prompt in prompts.items():
        with blame(place):
            text_or_ids = prompt if isinstance(prompt, str) else check("ids", prompt, tuple[int, ...])
            requests.append(inputs.process(text_or_ids, params))
    return make_call(given, requests)
