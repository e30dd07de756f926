"""The chat route through the official client, with a model whose words are scripted."""

import json
import shutil

import openai
import pytest

from dsa_runtime.weights.files import DEMO
from tests.chat.replies import dsml_calls, glm_call
from tests.checkpoints import edit_json
from tests.serve.test_api import TOOLS, client_of, script

TEMPLATE = (
    "{{ tools | length }}{{ reasoning_effort }};{% for m in messages %}{{ m.reasoning_content }}[{{ m.content }}]"
    "{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"
)
USER = {"role": "user", "content": "hi"}
REQUEST = {"model": "demo", "messages": [USER], "tools": TOOLS}


@pytest.fixture(scope="module")
def server(serving, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    with serving(f"serve.chat_template='{template}'") as (url, served):
        yield client_of(url).chat.completions, served


def test_arguments_stream_and_reasoning_has_both_names(server, monkeypatch):
    chat, served = server
    text = 'Example: <tool_call>f</tool_call> "done"'
    script(served, monkeypatch, "Why.</think>" + glm_call("f", a=text) + glm_call("f"))
    [whole] = chat.create(**REQUEST).choices
    with chat.stream(**REQUEST) as stream:
        [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        message = choice.message
        assert (message.reasoning, message.reasoning_content, choice.finish_reason) == ("Why.", "Why.", "tool_calls")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"a": text}, {}]
    assert "refusal" in whole.message.model_fields_set


def test_a_call_that_never_ends_is_none(server, monkeypatch):
    chat, served = server
    unfinished = glm_call("f", a="rm -r /tmp/x").partition("/x")[0]
    script(served, monkeypatch, "</think>" + unfinished)
    [whole] = chat.create(**REQUEST).choices
    assert (whole.message.content, whole.message.tool_calls, whole.finish_reason) == (unfinished, None, "stop")
    choices = [chunk.choices[0] for chunk in chat.create(**REQUEST, stream=True)]
    arguments = "".join(call.function.arguments for choice in choices for call in choice.delta.tool_calls or ())
    assert (arguments, choices[-1].finish_reason) == ('{"a": "rm -r /tmp', "stop")


def test_effort_earlier_reasoning_and_a_continued_message_reach_the_template(server, monkeypatch):
    chat, served = server
    prompts = script(served, monkeypatch, " four")
    request = REQUEST | {"messages": [USER, {"role": "assistant", "reasoning": "Why.", "content": "It is"}]}
    continued = {"continue_final_message": True, "add_generation_prompt": False}
    [choice] = chat.create(**request, reasoning_effort="low", extra_body=continued).choices
    assert (prompts, choice.message.content) == (["1low;[hi]Why.[It is"], " four")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"reasoning_effort": "most"}, "reasoning_effort must be"),
        ({"reasoning_effort": "none"}, "opens the reasoning"),
        ({"continue_final_message": True}, "last message from the assistant"),
        ({"add_generation_prompt": False}, "add_generation_prompt is not supported"),
        ({"messages": [{"role": "robot"}]}, "role must be"),
        ({"messages": [USER | {"tool_calls": [{"function": {"name": "f", "arguments": "[1]"}}]}]}, "a mapping"),
        ({"tools": [{"type": "function", "function": {"name": "<f>"}}]}, "function.name must"),
    ],
)
def test_mistakes_are_named(server, fields, words):
    chat, _ = server
    with pytest.raises(openai.BadRequestError, match=words):
        chat.create(**REQUEST, extra_body=fields)


def test_a_v32_checkpoint_chats_and_calls_tools(serving, tmp_path, monkeypatch):
    folder = shutil.copytree(DEMO, tmp_path / "model")
    edit_json(folder / "config.json", model_type="deepseek_v32")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    (folder / "encoding").mkdir()
    (folder / "encoding/encoding_dsv32.py").write_text('TOOLS_SYSTEM_TEMPLATE = "{tool_schemas}"')
    with serving(f"model.path='{folder}'", "model.weights=random", "spec=none") as (url, served):
        prompts = script(served, monkeypatch, "Look." + dsml_calls([("f", {"a": "12"})]))
        [choice] = client_of(url).chat.completions.create(**REQUEST).choices
        engine_prompt = served.core.inputs.process([USER]).prompt
        decoded = served.core.inputs.tokenizer.backend.decode(engine_prompt)
    [call] = choice.message.tool_calls
    assert (choice.message.content, json.loads(call.function.arguments)) == ("Look.", {"a": "12"})
    assert prompts[0].endswith("}<｜User｜>hi<｜Assistant｜></think>")
    assert decoded == "<｜begin▁of▁sentence｜><｜User｜>hi<｜Assistant｜></think>"
