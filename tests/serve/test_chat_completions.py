"""Chat completions as agents use them. The official client's types, which follow the spec, check our answers."""

import json

import httpx
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.serve.agents import AFTER_RESULTS, ARGUMENTS, REASONING, SCHEMA, TWO_CALLS, count
from tests.serve.test_api import client_of, script

MESSAGES = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA}}
AGENT = {"model": "demo", "messages": MESSAGES, "tools": [TOOL]}
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def served(agent_server):
    return agent_server[1]


@pytest.fixture(params=["whole", "streamed"])
def create(request, agent_server):
    completions = client_of(agent_server[0], "secret").chat.completions

    def streamed(**body):
        with completions.stream(**body, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    return streamed if request.param == "streamed" else completions.create


def post(agent_server, body):
    return httpx.post(f"{agent_server[0]}/v1/chat/completions", json=body, headers={"Authorization": "Bearer secret"})


def test_a_tool_round_trip(create, served, monkeypatch):
    script(served, monkeypatch, TWO_CALLS)
    completion = create(**AGENT, n=2)
    for choice in completion.choices:
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == ARGUMENTS
    assert completion.usage.completion_tokens_details.reasoning_tokens == 2 * count(served, REASONING)

    message = completion.choices[1].message
    results = [
        {"role": "tool", "tool_call_id": message.tool_calls[1].id, "content": "two"},
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "one"},
    ]
    prompts = script(served, monkeypatch, "</think>Done.")
    [choice] = create(**AGENT | {"messages": [*MESSAGES, message, *results]}).choices
    assert (prompts, choice.message.content, choice.finish_reason) == ([AFTER_RESULTS], "Done.", "stop")


def test_answers_follow_the_spec(agent_server, served, monkeypatch):
    script(served, monkeypatch, TWO_CALLS)
    body = AGENT | {"logprobs": True}
    ChatCompletion.model_validate(post(agent_server, body).json())
    *events, done, _ = post(agent_server, body | WITH_USAGE).text.split("\n\n")
    chunks = [ChatCompletionChunk.model_validate_json(event.removeprefix("data: ")) for event in events]
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices, done) == ("assistant", [], "data: [DONE]")


@pytest.mark.parametrize(("opening", "effort"), [("", "high"), ("\n<think>", "none")])
def test_stop_strings_and_the_count_of_reasoning_follow_the_tags(create, served, monkeypatch, opening, effort):
    reasoning = opening + "The Question: is easy</think>"
    script(served, monkeypatch, reasoning + "Four.\nQuestion: next")
    completion = create(**AGENT, stop=["Question:", "\n"], reasoning_effort=effort)
    [choice] = completion.choices
    assert (choice.message.reasoning, choice.message.content) == ("The Question: is easy", "Four.")
    assert completion.usage.completion_tokens_details.reasoning_tokens == count(served, reasoning)
    assert completion.usage.completion_tokens == count(served, reasoning + "Four.\n")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_plain_completion_stops_inside_think_tags(agent_server, served, monkeypatch):
    script(served, monkeypatch, "<think>The Question: is easy</think>")
    completions = client_of(agent_server[0], "secret").completions
    assert completions.create(model="demo", prompt="a", stop="Question").choices[0].text == "<think>The "
