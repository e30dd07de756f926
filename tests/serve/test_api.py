"""Through the official client."""

import json
import shutil

import httpx
import openai
import pytest

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.scheduler.output import Sample
from dsa_runtime.scheduler.request import Request
from dsa_runtime.weights.files import DEMO
from tests.checkpoints import edit_json

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

PROMPT, MESSAGES = "def mean(values):", [{"role": "user", "content": "Add two numbers."}]
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}{% for m in messages %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{{ c.function.arguments.a }}{% endfor %}{% endfor %}"
    "{{ '</think>' if enable_thinking is false else '<think>' }}"
)


def client_of(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def url(serving):
    with serving("serve.max_body_mb=0.1") as (url, _):
        yield url


@pytest.fixture(scope="module")
def control():
    with Engine.from_overrides(["model.dtype=float32", "spec=none"]) as engine:
        yield engine


def script(served, monkeypatch, text):
    """Make the model say this, and return the list of the prompts that it gets."""
    tokenizer, prompts = served.core.inputs.tokenizer, []

    def add_request(given):
        prompts.append(tokenizer.backend.decode(given.prompt))
        request = Request(given)
        for token in [*tokenizer.encode(text), 0]:
            if not request.is_finished:
                request.append(Sample(token, -1.0, {}))
                served._send([request.take_update()])

    monkeypatch.setattr(served.core, "add_request", add_request)
    return prompts


def test_completions_are_the_engines_whole_and_streamed(url, control):
    params = SamplingParams(max_tokens=16, temperature=1, seed=3, top_logprobs=2)
    expected, create = control.generate([PROMPT, "import os\n"], params), client_of(url).completions.create
    whole = create(model="demo", prompt=[PROMPT, "import os\n"], seed=3, logprobs=2, n=1, presence_penalty=0)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(model="demo", prompt=[PROMPT, "import os\n"], seed=3, logprobs=2, **options)
    for number, (choice, output) in enumerate(zip(whole.choices, expected, strict=True)):
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == number]
        assert choice.text == output.text == "".join(part.text for part in parts) == "".join(choice.logprobs.tokens)
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"] and len(parts) > 1
        streamed = [value for part in parts for value in part.logprobs.token_logprobs]
        assert choice.logprobs.token_logprobs == pytest.approx(output.logprobs, abs=1e-4) == streamed
        assert all(map(choice.text.startswith, choice.logprobs.tokens, choice.logprobs.text_offset))
        assert [len(best) for best in choice.logprobs.top_logprobs] == [
            len({token, *best}) for token, best in zip(output.token_ids, output.top_logprobs, strict=True)
        ]
    assert (whole.usage.completion_tokens, last.usage.total_tokens) == (32, whole.usage.prompt_tokens + 32)
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 2


def test_chat_is_the_engines_whole_and_streamed(url, control):
    [expected] = control.generate([MESSAGES], SamplingParams(max_tokens=20, logprobs=True))
    client, parts = client_of(url), [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]
    common = {"model": client.models.list().data[0].id, "temperature": 0, "max_completion_tokens": 20}
    [whole] = client.chat.completions.create(messages=MESSAGES, logprobs=True, top_logprobs=3, **common).choices
    with client.chat.completions.stream(messages=parts, **common) as stream:
        streamed = "".join(event.delta for event in stream if event.type == "content.delta")
    assert (whole.message.role, whole.message.content, streamed) == ("assistant", expected.text, expected.text)
    assert [token.logprob for token in whole.logprobs.content] == pytest.approx(expected.logprobs, abs=1e-4)
    assert all(token.top_logprobs[0].bytes == token.bytes for token in whole.logprobs.content)


def test_a_stop_string_that_spans_tokens(url, control):
    text = control.generate([PROMPT], SamplingParams(max_tokens=16))[0].text
    request = {"model": "demo", "prompt": PROMPT, "temperature": 0, "stop": text[11:22]}
    [whole] = client_of(url).completions.create(**request).choices
    streamed = "".join(chunk.choices[0].text for chunk in client_of(url).completions.create(**request, stream=True))
    assert (whole.text, streamed, whole.finish_reason) == (text[:11], text[:11], "stop")


def test_characters_that_span_tokens(url):
    """So hot a model writes stray bytes too."""
    request = {"model": "demo", "prompt": "# ", "temperature": 50, "seed": 1, "max_tokens": 150, "logprobs": 0}
    request["extra_body"] = {"ignore_eos": True}
    [whole] = client_of(url).completions.create(**request).choices
    streamed = "".join(chunk.choices[0].text for chunk in client_of(url).completions.create(**request, stream=True))
    assert streamed == whole.text and any(token.startswith("bytes:") for token in whole.logprobs.tokens)


def test_reasoning_and_tools(serving, tmp_path, monkeypatch):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    with serving(f"model.path='{folder}'") as (url, served):
        text = "北京?</think>Wait.\n<tool_call>f<arg_key>a</arg_key><arg_value>12</arg_value></tool_call>"
        prompts, chat = script(served, monkeypatch, text), client_of(url).chat.completions
        request = {"model": "demo", "messages": [{"role": "user", "content": "hi"}], "tools": TOOLS}
        [whole] = chat.create(**request, logprobs=True).choices
        with chat.stream(**request) as stream:
            [streamed] = stream.get_final_completion().choices
        for choice in (whole, streamed):
            [call], message = choice.message.tool_calls, choice.message
            assert (message.reasoning_content, message.content, choice.finish_reason) == (
                "北京?",
                "Wait.",
                "tool_calls",
            )
            assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"a": "12"})
        assert bytes(byte for token in whole.logprobs.content[:-1] for byte in token.bytes).decode() == text

        request["messages"] += [whole.message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
        unthinking = {"chat_template_kwargs": {"enable_thinking": False}}
        [plain] = chat.create(**request, tool_choice="none", extra_body=unthinking).choices
    assert (prompts[0], prompts[2], plain.message.content) == ("f;hi<think>", "hiWait.12ok</think>", text)


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("completions", b"{", 400, "not valid JSON"),
        ("completions", b"[" * 50_000, 400, "not valid JSON"),
        ("completions", b"[]", 400, "must be a mapping"),
        ("completions", b" " * 100_001, 413, "100,000 bytes"),
        ("completions", {"prompt": None}, 400, "prompt must be"),
        ("completions", {"prompt": ["a", ""]}, 400, "prompt[1]: The prompt is empty"),
        ("completions", {"prompt": [5000]}, 400, "token id 5000"),
        ("completions", {"prompt": MESSAGES}, 400, "must be an integer"),
        ("completions", {"prompt": "\ud800"}, 400, "not valid Unicode"),
        ("completions", {"max_tokens": 9000}, 400, "can never fit"),
        ("completions", {"temperature": float("nan")}, 400, "temperature must be"),
        ("completions", {"best_of": 2}, 400, "best_of is not supported. Leave it out, or set it to 1"),
        ("completions", {"model": "\ud800"}, 404, "is not served here"),
        ("completions", {"stop": ["a"] * 17}, 400, "at most 16"),
        ("completions", {"model": "other"}, 404, "demo is"),
        ("chat/completions", {"response_format": {"type": "yaml"}}, 400, "response_format.type: Input should be"),
        ("chat/completions", {"messages": []}, 400, "messages is empty"),
        ("chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "image_url"),
        ("chat/completions", {"tools": TOOLS}, 400, "no place for tools"),
        ("chat/completions", {"tool_choice": "required"}, 400, "there are no tools"),
        ("chat/completions", {"chat_template_kwargs": {"chat_template": "x"}}, 400, "chat_template is not a variable"),
        ("embeddings", {}, 404, "Not Found"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_mistakes_have_openais_shape(url, route, body, status, words):
    base = {"messages": MESSAGES} if "chat" in route else {"prompt": PROMPT}
    answer = httpx.post(f"{url}/v1/{route}", content=body if isinstance(body, bytes) else json.dumps(base | body))
    assert (answer.status_code, set(answer.json()["error"])) == (status, {"message", "type", "param", "code"})
    assert words in answer.json()["error"]["message"]


@pytest.mark.parametrize("route", ["completions", "chat/completions"])
def test_continuous_usage_counts_each_choices_tokens_so_far(url, route):
    body = {"prompt": PROMPT, "logprobs": 0} if route == "completions" else {"messages": MESSAGES, "logprobs": True}
    body |= {"n": 2, "max_tokens": 12, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    events = httpx.post(f"{url}/v1/{route}", json=body).raise_for_status().text.split("\n\n")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events[:-2]]
    prompt_tokens = last["usage"]["prompt_tokens"]
    counts = [0, 0]
    for chunk in chunks:
        [choice] = chunk["choices"]
        counts[choice["index"]] += len(choice["logprobs"]["tokens" if route == "completions" else "content"])
        count = counts[choice["index"]]
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count, "total_tokens": prompt_tokens + count}
        assert chunk["usage"] == usage
    assert (counts, last["usage"]["completion_tokens"]) == ([12, 12], 24)


def test_a_probe_may_ask_for_the_head_alone(url):
    assert {httpx.head(url + path).status_code for path in ("/health", "/metrics", "/version")} == {200}


def test_harmless_parameters_are_taken(url, control):
    body = {"prompt": PROMPT, "top_p": 0, "stop": "", "logprobs": False, "parallel_tool_calls": False, "functions": []}
    body |= {"service_tier": "default", "safety_identifier": "a", "prompt_cache_key": "b"}
    [choice] = httpx.post(f"{url}/v1/completions", json=body).json()["choices"]
    assert choice["text"] == control.generate([PROMPT], SamplingParams(max_tokens=16))[0].text


def test_too_long_a_prompt_has_openais_code(url, control):
    answer = httpx.post(f"{url}/v1/completions", json={"prompt": [5] * 9000})
    assert answer.json()["error"]["code"] == "context_length_exceeded"
    with pytest.raises(DsaError, match="10,000,000 characters exceed"):
        control.generate(["a" * 10**7])


def test_a_body_without_a_length_is_limited_too(url):
    assert httpx.post(f"{url}/v1/completions", content=iter([b" " * 60_000] * 2)).status_code == 413


def test_the_key_guards_the_api_alone(serving):
    with serving(key="secret") as (url, _):
        with pytest.raises(openai.AuthenticationError):
            client_of(url, "wrong").completions.create(model="demo", prompt="a")
        assert client_of(url, "secret").completions.create(model="demo", prompt="a", max_tokens=2, seed=0).choices
        assert [httpx.get(url + route).status_code for route in ("/v1/models", "/health")] == [401, 200]
        report = httpx.get(f"{url}/metrics").text
    for line in ('calls_total{outcome="401"} 1.0', "generated_tokens_total 2.0", "first_token_seconds_count 1.0"):
        assert f"dsa_runtime_{line}" in report
