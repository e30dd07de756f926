"""A forced call that `max_tokens` cuts short, whole and streamed, and then sent back."""

import anthropic
import pytest

from tests.serve.agents import SCHEMA, UNFINISHED_CALL, count
from tests.serve.test_api import client_of, script

MESSAGES = [{"role": "user", "content": "hi"}]
PARTIAL_ARGUMENTS = '{"a": "rm -r /tmp'
NEXT_PROMPT = 'f;[user:hi][assistant:f{"a": "rm -r /tmp"}][tool:Cut.]<think>'


@pytest.fixture
def cut(agent_server, monkeypatch):
    """The prompts that the model gets, and the `max_tokens` that ends its reply inside the call."""
    served = agent_server[1]
    text = "</think>" + UNFINISHED_CALL
    return script(served, monkeypatch, text), count(served, text)


def test_chat_completions(agent_server, cut):
    prompts, max_tokens = cut
    create = client_of(agent_server[0], "secret").chat.completions.create
    tools = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    request = {"model": "demo", "tools": tools, "tool_choice": "required", "max_tokens": max_tokens}
    [choice] = create(**request, messages=MESSAGES).choices
    [call] = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == (None, "length")
    deltas = [chunk.choices[0].delta for chunk in create(**request, messages=MESSAGES, stream=True)]
    streamed = "".join(part.function.arguments for delta in deltas for part in delta.tool_calls or ())
    assert call.function.arguments == streamed == PARTIAL_ARGUMENTS

    result = {"role": "tool", "tool_call_id": call.id, "content": "Cut."}
    create(**request, messages=[*MESSAGES, choice.message, result])
    assert prompts[-1] == NEXT_PROMPT


def test_responses(agent_server, cut):
    prompts, max_tokens = cut
    create = client_of(agent_server[0], "secret").responses.create
    tools = [{"type": "function", "name": "f", "parameters": SCHEMA}]
    request = {"model": "demo", "tools": tools, "tool_choice": "required", "max_output_tokens": max_tokens}
    *_, last_event = create(**request, input=MESSAGES, stream=True)
    for response in (create(**request, input=MESSAGES), last_event.response):
        [call] = response.output
        assert (response.status, call.status, call.arguments) == ("incomplete", "incomplete", PARTIAL_ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Cut."}
    create(**request, input=[*MESSAGES, call, result])
    assert prompts[-1] == NEXT_PROMPT


def test_a_whole_message_cannot_hold_partial_arguments(agent_server, cut):
    _, max_tokens = cut
    create = anthropic.Anthropic(base_url=agent_server[0], api_key="secret", max_retries=0).messages.create
    request = {"model": "demo", "tools": [{"name": "f", "input_schema": SCHEMA}], "tool_choice": {"type": "any"}}
    request |= {"max_tokens": max_tokens, "thinking": {"type": "adaptive"}}
    reply = create(**request, messages=MESSAGES)
    assert (reply.content, reply.stop_reason) == ([], "max_tokens")
    create(**request, messages=[*MESSAGES, {"role": "assistant", "content": reply.content}, *MESSAGES])
