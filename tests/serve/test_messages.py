"""Anthropic's Messages API, through the official client. Its types, which follow the spec, check our answers."""

import json

import anthropic
import httpx
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.serve.agents import (
    AFTER_RESULTS,
    ARGUMENTS,
    REASONING,
    SCHEMA,
    TWO_CALLS,
    UNFINISHED_CALL,
    count,
    events_of,
    fail_after,
)
from tests.serve.test_api import script

USER = {"role": "user", "content": "hi"}
TOOL = {"name": "f", "input_schema": SCHEMA}
PLAIN = {"model": "demo", "messages": [USER], "max_tokens": 200}
AGENT = PLAIN | {"system": "Be brief.", "tools": [TOOL], "thinking": {"type": "adaptive"}}


@pytest.fixture
def served(agent_server):
    return agent_server[1]


@pytest.fixture(scope="module")
def messages(agent_server):
    return anthropic.Anthropic(base_url=agent_server[0], api_key="secret", max_retries=0).messages


@pytest.fixture(params=["whole", "streamed"])
def create(request, messages):
    def streamed(**body):
        with messages.stream(**body) as stream:
            return stream.get_final_message()

    return streamed if request.param == "streamed" else messages.create


def post(agent_server, body, route="messages"):
    url = f"{agent_server[0]}/v1/{route}?beta=true"
    return httpx.post(url, content=json.dumps(body), headers={"x-api-key": "secret"}, timeout=60)


def test_a_tool_round_trip(create, served, monkeypatch):
    script(served, monkeypatch, TWO_CALLS)
    reply = create(**AGENT)
    thinking, text, *calls = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == ("Why.", "Look.", "tool_use")
    assert [(call.name, call.input) for call in calls] == [("f", arguments) for arguments in ARGUMENTS]
    assert thinking.signature
    assert reply.usage.output_tokens == count(served, TWO_CALLS) + 1
    assert reply.usage.output_tokens_details.thinking_tokens == count(served, REASONING)

    results = [
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": [{"type": "text", "text": "two"}]},
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "one"},
    ]
    history = [USER, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    prompts = script(served, monkeypatch, "</think>Done.")
    last = create(**AGENT | {"messages": history})
    assert (prompts, last.content[0].text, last.stop_reason) == ([AFTER_RESULTS], "Done.", "end_turn")
    assert last.usage.input_tokens == count(served, AFTER_RESULTS)


def test_answers_follow_the_spec(agent_server, served, monkeypatch):
    script(served, monkeypatch, TWO_CALLS)
    Message.model_validate(post(agent_server, AGENT).json())
    events = events_of(post(agent_server, AGENT | {"stream": True}))
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    outline = [(event["type"], event.get("index")) for event in events if event["type"] != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_the_models_own_text_is_that_of_a_completion(create, messages, agent_server):
    greedy = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    prompt = "[user:hi]</think>"
    [expected] = post(agent_server, greedy | {"prompt": prompt}, "completions").json()["choices"]
    reply = create(**PLAIN, extra_body=greedy)
    assert (reply.content[0].text, reply.stop_reason) == (expected["text"], "max_tokens")
    assert reply.usage.cache_read_input_tokens > 0
    counted = messages.count_tokens(model="demo", messages=[USER]).input_tokens
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted == count(agent_server[1], prompt)


def test_what_claude_code_sends(agent_server, served, monkeypatch):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL | {"name": "new"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    search = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "late"}]}
    body = {
        "model": "demo",
        "system": [text("x-anthropic-billing-header: cc_version=1"), text("A"), text("B")],
        "messages": [
            {"role": "user", "content": [text("C"), text("D")]},
            {"role": "system", "content": [text("E"), *changes]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, search]},
            {"role": "user", "content": [text("F"), found | {"is_error": True}]},
        ],
        "tools": [TOOL, TOOL | {"name": "old"}, TOOL | {"name": "late", "defer_loading": True}],
        "metadata": {"user_id": "1"},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    prompts = script(served, monkeypatch, "a " * 600)
    answer = post(agent_server, body).json()
    assert prompts == [
        "f;late;new;high[system:A\n\nB][user:C\n\nD][system:E][assistant:f{}][tool:Error:\n\nlate][user:F]<think>"
    ]
    assert answer["stop_reason"] == "model_context_window_exceeded"
    assert answer["usage"]["input_tokens"] + answer["usage"]["output_tokens"] == served.core.inputs.max_context


def test_a_stop_sequence_is_named_and_skips_the_thinking(create, served, monkeypatch):
    script(served, monkeypatch, "The Question: is easy</think>Four. Answer: Question:")
    reply = create(**AGENT, stop_sequences=["Question:", " Answer"])
    assert (reply.content[0].thinking, reply.content[1].text) == ("The Question: is easy", "Four.")
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", " Answer")


def test_a_prefilled_reply_goes_on_and_unasked_thinking_is_left_out(create, served, monkeypatch):
    prompts = script(served, monkeypatch, "<think>Hm.</think> four")
    reply = create(**PLAIN | {"messages": [USER, {"role": "assistant", "content": "It is"}]})
    assert (prompts, [block.text for block in reply.content]) == (["[user:hi][assistant:It is"], [" four"])


def test_tool_choice(create, served, monkeypatch):
    prompts = script(served, monkeypatch, TWO_CALLS)
    auto = create(**AGENT, tool_choice={"type": "auto"})
    assert [block.input for block in auto.content[2:]] == ARGUMENTS
    none = create(**AGENT, tool_choice={"type": "none"})
    assert (none.stop_reason, prompts[1]) == ("end_turn", prompts[0].removeprefix("f;"))


def test_a_call_that_never_ends_is_text(messages, served, monkeypatch):
    script(served, monkeypatch, "</think>" + UNFINISHED_CALL)
    reply = messages.create(**AGENT)
    assert ([block.text for block in reply.content], reply.stop_reason) == ([UNFINISHED_CALL], "end_turn")


def test_a_failure_reaches_the_client(create, served, monkeypatch):
    fail_after(served, monkeypatch, tokens=2)
    with pytest.raises(anthropic.APIStatusError, match="not finite") as raised:
        create(**PLAIN)
    assert raised.value.body["error"]["type"] == "api_error"


def test_the_client_finds_the_model(agent_server):
    client = anthropic.Anthropic(base_url=agent_server[0], api_key="secret")
    assert [model.id for model in client.models.list()] == ["demo"]


def test_both_routes_need_the_key(agent_server):
    messages = anthropic.Anthropic(base_url=agent_server[0], api_key="wrong", max_retries=0).messages
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        messages.create(**PLAIN)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        messages.count_tokens(model="demo", messages=[USER])


def test_a_prompt_beyond_the_context_is_counted_up_to_a_limit(agent_server, served):
    def counted(text):
        return post(agent_server, {"messages": [USER | {"content": text}]}, "messages/count_tokens")

    assert counted("a " * 9000).json() == {"input_tokens": count(served, f"[user:{'a ' * 9000}]</think>")}
    assert "at most 8,000,000 characters" in counted("a" * 8_000_000).text


def user_with(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens: Field required"),
        ({"max_tokens": "5"}, "max_tokens: Input should be a valid integer"),
        ({"messages": []}, "messages is empty"),
        ({"messages": [USER] * 65_537}, "at most 65,536"),
        ({"messages": [{"role": "robot", "content": ""}]}, "'robot'"),
        ({"messages": [USER | {"content": "a " * 600}]}, "prompt is too long"),
        ({"messages": [USER | {"content": "\ud800"}]}, "nicode"),
        (user_with(), "messages is empty"),
        (user_with({"type": "image"}), "messages.0.content.0: Input tag 'image'"),
        (user_with(*[{"type": "text", "text": ""}] * 4097), "at most 4096 items"),
        ({"stop_sequences": ["a"] * 17}, "stop_sequences: List should have at most 16"),
        ({"temperature": -1}, "temperature must be"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [TOOL | {"input_schema": {"a": json.loads("[" * 500 + "]" * 500)}}]}, "tools.0.input_schema"),
        ({"tools": [], "tool_choice": {"type": "any"}}, "there are no tools"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_mistakes_have_anthropics_shape(agent_server, fields, words):
    answer = post(agent_server, PLAIN | fields)
    error = answer.json()["error"]
    assert (answer.status_code, answer.json()["type"], error["type"]) == (400, "error", "invalid_request_error")
    assert words in error["message"]
