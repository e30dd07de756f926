"""From the body of a call to the engine's requests."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from dsa_runtime.config.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from dsa_runtime.config.schema import Between, Count, check
from dsa_runtime.engine.setup import Setup
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.scheduler.request import Request
from dsa_runtime.serve.reply import THINK

MAX_STOPS, MAX_STOP_LENGTH, MAX_PROMPTS = 16, 256, 256  # each stop string is searched for at every token
SAMPLING = "temperature", "top_p", "top_k", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos"
COMMON = *SAMPLING, "model", "max_tokens", "logprobs", "stream", "stream_options", "cache_salt"
LABELS = "user", "safety_identifier", "prompt_cache_key"  # they change no answer
CHAT = "messages", "max_completion_tokens", "top_logprobs", "tools", "tool_choice", "chat_template_kwargs"
# Parameters that are not built, with the value that asks for nothing.
NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), 1),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("echo", "store"), False),
    **{"logit_bias": {}, "metadata": {}, "suffix": "", "modalities": ["text"], "service_tier": "auto"},
    **{"response_format": {"type": "text"}, "parallel_tool_calls": True, "functions": [], "function_call": "none"},
}
Alternatives = Annotated[int, Between(0, MAX_TOP_LOGPROBS)]


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


@dataclass(frozen=True)
class Call:
    requests: list[Request]
    stream: bool
    stream_usage: bool
    thinking: bool = False  # the prompt has opened the reasoning
    tools: dict[str, Mapping[str, Any]] = field(default_factory=dict)  # the schema of each one's parameters, by name


def _fields(body: bytes, known: tuple[str, ...], model: str) -> dict[str, Any]:
    """Null means absent."""
    try:
        given = check("The body", json.loads(body), dict)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"The body is not valid JSON: {error}.") from error
    given = {key: value for key, value in given.items() if value is not None}
    if not given.get("tools"):
        given.pop("parallel_tool_calls", None)
    for key, value in given.items():
        if (
            key not in known + LABELS
            and (key, value) != ("service_tier", "default")
            and (key not in NEUTRAL or value != NEUTRAL[key])
        ):
            allowed = f", or set it to {json.dumps(NEUTRAL[key])}" if key in NEUTRAL else ""
            raise Refusal(
                400, f"{key[:100]} is not supported. Leave it out{allowed}.", key[:100], "unsupported_parameter"
            )
    if (name := check("model", given.get("model", model), str)) != model:
        raise Refusal(404, f"The model {name[:100]} is not served here; {model} is.", "model", "model_not_found")
    return given


def _params(given: Mapping[str, Any], **more: Any) -> SamplingParams:
    chosen: dict[str, Any] = {"temperature": 1.0} | {key: given[key] for key in SAMPLING if key in given}
    if chosen.get("stop") == "":
        del chosen["stop"]
    if chosen.get("top_p") == 0:  # OpenAI's way to ask for the likeliest token
        chosen |= {"top_p": 1.0, "temperature": 0.0}
    params = SamplingParams(**chosen, **more)
    if len(stops := params.stop or ()) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise Refusal(400, f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters.", "stop")
    return params


def _call(given: Mapping[str, Any], requests: list[Request]) -> Call:
    options = check("stream_options", given.get("stream_options", {}), dict)
    usage = check("stream_options.include_usage", options.pop("include_usage", None) or False, bool)
    for key in (key for key, value in options.items() if value):
        raise Refusal(400, f"stream_options.{key[:100]} is not supported. Leave it out.", "stream_options")
    for request in requests:
        request.namespace = check("cache_salt", given.get("cache_salt"), str | None)
    return Call(requests, check("stream", given.get("stream", False), bool), usage)


def completion(body: bytes, setup: Setup, model: str) -> Call:
    given = _fields(body, (*COMMON, "prompt"), model)
    if not isinstance(prompt := given.get("prompt"), str | list):
        raise Refusal(400, "prompt must be text, a list of token ids, or a list of either.", "prompt")
    prompts = prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]
    if len(prompts) > MAX_PROMPTS:
        raise Refusal(400, f"prompt takes at most {MAX_PROMPTS} prompts.", "prompt")
    logprobs = given.get("logprobs")
    alternatives = None if logprobs is False else check("logprobs", logprobs, Alternatives | None)
    wanted = {"logprobs": alternatives is not None, "top_logprobs": alternatives or 0}
    params, requests = _params(given, max_tokens=given.get("max_tokens", 16), **wanted), []
    for number, own in enumerate(prompts):
        with blame(f"prompt[{number}]" if prompts is prompt else "prompt"):
            requests.append(setup.request(own if isinstance(own, str) else check("ids", own, tuple[int, ...]), params))
    return _call(given, requests)


def _message(message: dict[str, Any]) -> dict[str, Any]:
    """As templates want it: the content as text, and a call's arguments as a mapping."""
    check("role", message.get("role"), Literal["system", "developer", "user", "assistant", "tool"])
    content = message.get("content") or ""
    if isinstance(content, list):
        parts = check("content", content, tuple[dict, ...])
        for part in parts:
            check("the type of a content part", part.get("type"), Literal["text"])
        content = "".join(check("text", part.get("text"), str) for part in parts)
    message = {key: value for key, value in message.items() if value is not None}
    message |= {"content": check("content", content, str), "role": message["role"].replace("developer", "system")}
    if "tool_calls" in message:
        message["tool_calls"] = calls = check("tool_calls", message["tool_calls"], tuple[dict, ...])
        for call in calls:
            call["function"] = function = check("tool_calls.function", call.get("function"), dict)
            try:
                function["arguments"] = json.loads(check("arguments", function.get("arguments") or "{}", str))
            except (ValueError, RecursionError) as error:
                raise DsaError(f"a tool call's arguments are not valid JSON: {error}.") from error
    return message


def _parameters(tools: tuple[dict[str, Any], ...]) -> dict[str, Mapping[str, Any]]:
    found: dict[str, Mapping[str, Any]] = {}
    for number, tool in enumerate(tools):
        with blame(f"tools[{number}]"):
            check("type", tool.get("type"), Literal["function"])
            if (function := check("function", tool.get("function"), dict)).get("strict"):
                raise DsaError("strict is not supported, since nothing constrains decoding. Leave it out.")
            parameters = check("parameters", function.get("parameters") or {}, dict)
            check("properties", parameters.get("properties") or {}, dict)
            found[check("function.name", function.get("name"), str)] = parameters
    return found


def chat(body: bytes, setup: Setup, model: str) -> Call:
    given, messages = _fields(body, (*COMMON, *CHAT), model), []
    for number, message in enumerate(check("messages", given.get("messages"), tuple[dict, ...])):
        with blame(f"messages[{number}]"):
            messages.append(_message(message))
    if not messages:
        raise Refusal(400, "messages is empty. Give at least one.", "messages")
    tools = check("tools", given.get("tools", ()), tuple[dict, ...])
    if check("tool_choice", given.get("tool_choice", "auto"), Literal["auto", "none"]) == "none":
        tools = ()
    parameters, tokenizer = _parameters(tools), setup.intake.tokenizer
    assert tokenizer is not None
    variables = check("chat_template_kwargs", given.get("chat_template_kwargs", {}), dict)
    tokens = tokenizer.encode_chat(messages, tools, variables, setup.source.shapes.max_positions)

    room = max(setup.capacity.max_context - len(tokens), 1)
    limit = next(
        (check(key, given[key], Count) for key in ("max_completion_tokens", "max_tokens") if key in given), room
    )
    params = _params(
        given, max_tokens=limit, **{key: given[key] for key in ("logprobs", "top_logprobs") if key in given}
    )
    if params.top_logprobs and not params.logprobs:
        raise Refusal(400, "top_logprobs needs logprobs=true.", "top_logprobs")
    thinking = tokenizer.backend.decode(tokens[-16:], skip_special_tokens=False).rstrip().endswith(THINK)
    return replace(_call(given, [setup.request(tokens, params)]), thinking=thinking, tools=parameters)
