"""The formats against their oracles. Those in the packages trl and vllm are read as files, and skipped if absent."""

import importlib.util
import random
import runpy
import shutil
from pathlib import Path

import pytest

from dsa_runtime import DsaError
from dsa_runtime.text.chat.conversation import Conversation, read_messages, read_tools
from dsa_runtime.text.chat.deepseek_v32 import ENCODER_FILE
from dsa_runtime.text.tokenizer import Tokenizer
from dsa_runtime.weights.files import DEMO
from tests.chat.replies import dsml_calls, parsed
from tests.checkpoints import edit_json

PARAMETERS = {"properties": {"text": {"type": "string"}, "zip": {"type": "string"}, "n": {"type": "array"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "北 {dsml_token}", "parameters": PARAMETERS}}]
ARGUMENTS = {"text": 'a "b"\n<tool_call>f</tool_call>', "zip": "10115", "n": [1, "北"]}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": ARGUMENTS}}
USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "reasoning": "Why.", "content": "Look.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "ok"}


def file_of(package, path):
    spec = importlib.util.find_spec(package)
    if spec is None:
        pytest.skip(f"needs the files of {package}: pip install --no-deps {package}")
    return Path(spec.origin).parent / path


def render(chat, messages, tools=(), **options):
    return chat.render(Conversation(read_messages(messages), read_tools(tools), **options))


def chat_without_a_template(folder, model_type, encoder=None):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DEMO / name, folder)
    edit_json(folder / "config.json", model_type=model_type)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    if encoder is not None:
        (folder / ENCODER_FILE).parent.mkdir()
        (folder / ENCODER_FILE).write_text(encoder, encoding="utf-8")
    return Tokenizer(folder).chat


@pytest.mark.parametrize("name", ["glm5_2", "glm5_3_flash", "glm5_3_flash_v2", "glm5_3_flash_v3"])
def test_what_glms_templates_write_parses_back(name):
    chat = Tokenizer(DEMO, str(file_of("trl", f"chat_templates/{name}.jinja"))).chat
    prompt = render(chat, [USER], TOOLS, reasoning_effort="high")
    later = render(chat, [USER, ANSWER, RESULT], TOOLS, reasoning_effort="high")
    assert prompt.in_reasoning and "Reasoning Effort: High" in prompt.text
    reply = later.text.removeprefix(prompt.text).partition("<|observation|>")[0]
    expected = [("reasoning", "Why."), ("content", "Look."), ("f", ARGUMENTS)]
    assert parsed(reply, chat.markup, {"f": PARAMETERS}, in_reasoning=True) == expected

    continued = render(chat, [USER, {"role": "assistant", "content": "It is"}], continue_final_message=True)
    assert continued.text.endswith("</think>It is") and not continued.in_reasoning
    if name == "glm5_2":
        assert not render(chat, [USER], reasoning_effort="none").in_reasoning
    else:
        with pytest.raises(DsaError, match="reasoning_effort is none"):
            render(chat, [USER], reasoning_effort="none")


def random_messages(chance):
    messages = [{"role": "system", "content": "Be {brief}."}] if chance.random() < 0.5 else []
    for _ in range(chance.randint(1, 3)):
        messages.append(USER)
        for _ in range(chance.randint(0, 2)):
            calls = chance.choices([CALL, {"function": {"name": "f", "arguments": "{}"}}], k=chance.randint(1, 3))
            messages.append(ANSWER | {"tool_calls": calls, "content": chance.choice(["", "Look."])})
            messages += [RESULT | {"content": str(number)} for number in range(len(calls))]
        messages.append({"role": "assistant", "reasoning": "So.", "content": chance.choice(["", "Done."])})
    return messages if chance.random() < 0.4 else messages[:-1]


def test_v32s_prompts_equal_vllms(tmp_path):
    path = file_of("vllm", "tokenizers/deepseek_v32_encoding.py")
    encode = runpy.run_path(str(path))["encode_messages"]
    chat = chat_without_a_template(tmp_path, "deepseek_v32", path.read_text(encoding="utf-8"))
    chance = random.Random(0)
    for _ in range(500):
        messages = random_messages(chance)
        tools = chance.choice([[], TOOLS, TOOLS * 2])
        thinks = chance.random() < 0.5
        continues = messages[-1]["role"] == "assistant" and chance.random() < 0.5
        expected = encode(
            [{"role": "system", "tools": tools}, *messages],
            thinking_mode="thinking" if thinks else "chat",
            drop_thinking=messages[-1]["role"] == "user",
            continue_final_message=continues,
        )
        prompt = render(chat, messages, tools, variables={"thinking": thinks}, continue_final_message=continues)
        assert prompt.text == expected
        assert prompt.in_reasoning == (expected.rfind("<think>") > expected.rfind("</think>"))


def test_v32s_tools_paragraph_is_read_as_data(tmp_path):
    encoder = 'raise SystemExit\nTOOLS_SYSTEM_TEMPLATE = "{dsml_token} {dsml_token.upper} {tool_schemas}"'
    chat = chat_without_a_template(tmp_path, "deepseek_v32", encoder)
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert render(chat, [USER, ANSWER, RESULT], tools, reasoning_effort="low").text == (
        '<｜begin▁of▁sentence｜>\n\n｜DSML｜ {dsml_token.upper} {"name": "f"}'
        "<｜User｜>Hi<｜Assistant｜><think>Why.</think>"
        f"Look.{dsml_calls([('f', ARGUMENTS)])}<｜end▁of▁sentence｜>"
        "\n\n<function_results>\n<result>ok</result>\n</function_results>\n\n<think>"
    )
    for messages, words in [([USER, RESULT], "must answer a tool call"), ([USER, ANSWER], "lack 1 of their results")]:
        with pytest.raises(DsaError, match=words):
            render(chat, messages)


def test_v32_keeps_a_later_system_message_out_of_the_assistants_turn(tmp_path):
    chat = chat_without_a_template(tmp_path, "deepseek_v32")
    system = {"role": "system", "content": "Note."}
    prompt = render(chat, [USER, system, ANSWER, RESULT, system], reasoning_effort="low")
    assert "<｜User｜>Hi\n\nNote.<｜Assistant｜><think>Why." in prompt.text
    assert prompt.text.endswith("ok\n\nNote.</result>\n</function_results>\n\n<think>") and prompt.in_reasoning


@pytest.mark.parametrize(("encoder", "words"), [(None, "cannot be read"), ("(", "not valid Python"), ("", "has no")])
def test_v32_without_its_encoder_chats_without_tools(tmp_path, encoder, words):
    chat = chat_without_a_template(tmp_path, "deepseek_v32", encoder)
    assert render(chat, [USER]).text == "<｜begin▁of▁sentence｜><｜User｜>Hi<｜Assistant｜></think>"
    assert words in chat.summary()
    with pytest.raises(DsaError, match=words):
        render(chat, [USER], TOOLS)


def test_a_model_that_cannot_chat_says_so(tmp_path):
    assert "cannot chat" in chat_without_a_template(tmp_path, "glm_moe_dsa").summary()


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "is no file"), (b"", "1 to 1,000,000"), (b"\xff", "Cannot read"), (b"\n{% if", "line 2")],
)
def test_a_bad_template_file_is_refused(tmp_path, content, words):
    if content is not None:
        (tmp_path / "chat.jinja").write_bytes(content)
    with pytest.raises(DsaError, match=words):
        Tokenizer(DEMO, str(tmp_path / "chat.jinja"))
