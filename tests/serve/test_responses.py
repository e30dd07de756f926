"""OpenAI's Responses API, through the official client. Its types, which follow the spec, check our answers."""

import json

import httpx
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.chat.replies import glm_call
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
from tests.serve.test_api import client_of, script

USER = {"role": "user", "content": "hi"}
TOOL = {"type": "function", "name": "f", "parameters": SCHEMA, "strict": False}
PLAIN = {"model": "demo", "input": "hi"}
AGENT = PLAIN | {"instructions": "Be brief.", "tools": [TOOL]}
EVENTS = TypeAdapter(list[ResponseStreamEvent])


@pytest.fixture
def served(agent_server):
    return agent_server[1]


@pytest.fixture(params=["whole", "streamed"])
def create(request, agent_server):
    responses = client_of(agent_server[0], "secret").responses

    def streamed(**body):
        with responses.stream(**body) as stream:
            return list(stream)[-1].response

    return streamed if request.param == "streamed" else responses.create


def post(agent_server, body, route="responses"):
    headers = {"Authorization": "Bearer secret"}
    return httpx.post(f"{agent_server[0]}/v1/{route}", content=json.dumps(body), headers=headers, timeout=60)


def test_a_tool_round_trip(create, served, monkeypatch):
    script(served, monkeypatch, TWO_CALLS)
    response = create(**AGENT)
    reasoning, _, *calls = response.output
    assert (reasoning.content[0].text, response.output_text, response.status) == ("Why.", "Look.", "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == [("f", each) for each in ARGUMENTS]
    assert response.usage.output_tokens == count(served, TWO_CALLS) + 1
    assert response.usage.output_tokens_details.reasoning_tokens == count(served, REASONING)

    results = [
        {"type": "function_call_output", "call_id": calls[1].call_id, "output": "two"},
        {
            "type": "function_call_output",
            "call_id": calls[0].call_id,
            "output": [{"type": "input_text", "text": "one"}],
        },
    ]
    prompts = script(served, monkeypatch, "</think>Done.")
    last = create(**AGENT | {"input": [USER, *response.output, *results]})
    assert (prompts, last.output_text) == ([AFTER_RESULTS], "Done.")
    assert last.usage.input_tokens == count(served, AFTER_RESULTS)


def test_answers_follow_the_spec(agent_server, served, monkeypatch):
    script(served, monkeypatch, TWO_CALLS)
    Response.model_validate(post(agent_server, AGENT).json())
    events = EVENTS.validate_python(events_of(post(agent_server, AGENT | {"stream": True})))
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def text_item(kind):
        return ["output_item.added", "content_part.added", f"{kind}.done", "content_part.done", "output_item.done"]

    call = ["output_item.added", "function_call_arguments.done", "output_item.done"]
    outline = [event.type.removeprefix("response.") for event in events if not event.type.endswith(".delta")]
    items = [*text_item("reasoning_text"), *text_item("output_text"), *call, *call]
    assert outline == ["created", "in_progress", *items, "completed"]

    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    for index, item in enumerate(output):
        deltas = [event for event in events if event.type.endswith(".delta") and event.output_index == index]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert ("".join(event.delta for event in deltas), {event.item_id for event in deltas}) == (text, {item.id})


def test_the_models_own_text_is_that_of_a_completion(create, agent_server):
    completion = {"prompt": "none[user:hi]</think>", "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    [expected] = post(agent_server, completion, "completions").json()["choices"]
    options = {"reasoning": {"effort": "none"}, "extra_body": {"ignore_eos": True}}
    response = create(**PLAIN, max_output_tokens=8, temperature=0, **options)
    assert (response.output_text, response.status) == (expected["text"], "incomplete")
    assert (response.incomplete_details.reason, response.output[0].status) == ("max_output_tokens", "incomplete")
    assert response.usage.input_tokens_details.cached_tokens > 0


def test_a_request_to_store_is_served_and_told_that_nothing_was(agent_server):
    response = post(agent_server, {"model": "demo", **PLAIN, "max_output_tokens": 1, "store": True})
    assert (response.status_code, response.json()["store"]) == (200, False)


def test_what_codex_sends(agent_server, served, monkeypatch):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": parts}

    namespace = {"type": "namespace", "name": "goals", "description": "", "tools": [TOOL]}
    body = {
        "model": "demo",
        "input": [
            message("developer", "A"),
            message("developer", "B", "C"),
            message("user", "D"),
            message("user", "E"),
        ],
        "tools": [TOOL, namespace, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "1",
        "client_metadata": {"turn_id": "1"},
    }
    prompts = script(served, monkeypatch, "</think>" + glm_call("goals__f", a="1"))
    [call] = Response.model_validate(post(agent_server, body).json()).output
    assert (call.namespace, call.name, call.arguments) == ("goals", "f", '{"a": "1"}')
    body["input"] += [call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}]
    post(agent_server, body)
    assert prompts[1] == 'f;goals__f;[system:A\n\nB\n\nC][user:D\n\nE][assistant:goals__f{"a": "1"}][tool:ok]<think>'


def test_a_call_that_never_ends_is_none(agent_server, served, monkeypatch):
    script(served, monkeypatch, "</think>" + UNFINISHED_CALL)
    assert Response.model_validate(post(agent_server, AGENT).json()).output_text == UNFINISHED_CALL
    [call] = events_of(post(agent_server, AGENT | {"stream": True}))[-1]["response"]["output"]
    assert (call["status"], call["arguments"]) == ("incomplete", '{"a": "rm -r /tmp')


def test_a_failure_ends_the_stream(agent_server, served, monkeypatch):
    fail_after(served, monkeypatch, tokens=0)
    first, *_, last = EVENTS.validate_python(events_of(post(agent_server, PLAIN | {"stream": True})))
    assert (first.type, last.type) == ("response.created", "response.failed")
    assert "not finite" in last.response.error.message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": None}, "input: Field required"),
        ({"input": []}, "input is empty"),
        ({"input": [USER] * 65_537}, "at most 65,536 items"),
        ({"input": [USER | {"content": [{"type": "input_image"}]}]}, "'input_image'"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "'item_reference'"),
        ({"input": [{"type": "function_call", "call_id": "1", "name": "f", "arguments": "}"}]}, "not valid JSON"),
        ({"max_output_tokens": 9000}, "can never fit"),
        ({"previous_response_id": "1"}, "previous_response_id is not supported"),
        ({"background": True}, "background is not supported"),
        ({"truncation": "auto"}, "truncation is not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include cannot have"),
        ({"tools": [{"type": "file_search"}]}, "'file_search'"),
        ({"tools": [{"type": "namespace", "tools": [{}] * 3000}] * 2}, "at most 4,096 functions"),
        ({"tools": [TOOL, TOOL]}, "Two tools are named f"),
        ({"tools": [TOOL | {"parameters": {"a": float("nan")}}]}, "finite"),
        ({"tool_choice": {"type": "function", "name": "h"}}, "tool_choice names h"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_mistakes_have_openais_shape(agent_server, fields, words):
    answer = post(agent_server, PLAIN | fields)
    assert (answer.status_code, set(answer.json()["error"])) == (400, {"message", "type", "param", "code"})
    assert words in answer.json()["error"]["message"]
