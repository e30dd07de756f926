"""DeepSeek-V3.2's chat. Its checkpoint has no template, but a Python encoder, whose prompts these equal."""

import ast
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dsa_runtime.errors import DsaError, blame
from dsa_runtime.text.chat.conversation import Conversation, Json
from dsa_runtime.text.chat.format import ChatFormat, ChatPrompt
from dsa_runtime.text.chat.markup import DSML, DSML_MARKUP, END_THINK, THINK

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"

ENCODER_FILE = "encoding/encoding_dsv32.py"
MAX_ENCODER_BYTES = 1_000_000
TOOLS_CONSTANT = "TOOLS_SYSTEM_TEMPLATE"
PLACEHOLDER = re.compile(r"\{(dsml_token|thinking_start_token|thinking_end_token|tool_schemas)\}")


def read_tools_paragraph(path: Path) -> str:
    """The model's fixed instructions on tools. They are a string in its encoder, which is parsed and never run."""
    try:
        if path.stat().st_size > MAX_ENCODER_BYTES:
            raise DsaError(f"the checkpoint's {ENCODER_FILE} is larger than {MAX_ENCODER_BYTES:,} bytes")
        module = ast.parse(path.read_bytes())
    except OSError as error:
        raise DsaError(f"the checkpoint's {ENCODER_FILE} cannot be read: {error.strerror}") from error
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise DsaError(f"the checkpoint's {ENCODER_FILE} is not valid Python") from error
    for statement in module.body:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(text)))
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=str(text)))
            ) if name == TOOLS_CONSTANT and "{tool_schemas}" in text:
                return text
    raise DsaError(f"the checkpoint's {ENCODER_FILE} has no {TOOLS_CONSTANT} with a place for the tools")


class DeepseekV32Format(ChatFormat):
    """The model reasons only if the variable `thinking` or `enable_thinking` is true."""

    markup = DSML_MARKUP

    def __init__(self, folder: Path) -> None:
        self.description = "DeepSeek-V3.2's format"
        self._tools_paragraph = ""
        self._tools_obstacle = None
        try:
            self._tools_paragraph = read_tools_paragraph(folder / ENCODER_FILE)
        except DsaError as error:
            self._tools_obstacle = str(error)
            self.description += f", without tools, since {error}"

    def _render(self, conversation: Conversation) -> ChatPrompt:
        variables = conversation.all_variables
        thinks = bool(variables.get("thinking") or variables.get("enable_thinking"))
        messages = _without_interrupting_system_messages(conversation.messages)
        users = [number for number, message in enumerate(messages) if message["role"] == "user"]
        last_user = max(users, default=-1)

        parts = [BOS]
        if conversation.tools:
            parts.append(self._tools(conversation.tools))
        turns = _Turns()
        for number, message in enumerate(messages):
            with_reasoning = thinks and number >= last_user  # earlier turns lose theirs
            with blame(f"messages[{message['number']}]"):
                parts.append(turns.render(message, with_reasoning))
        if turns.results_due:
            raise DsaError(f"The last tool calls lack {turns.results_due} of their results. Give each a tool message.")
        text = "".join(parts)

        last = messages[-1]
        if conversation.continue_final_message:
            text = text.removesuffix(EOS)
            if thinks and not last["content"]:
                return ChatPrompt(text.removesuffix(END_THINK), in_reasoning=True)
            return ChatPrompt(text, in_reasoning=False)
        if last["role"] == "assistant":
            text += ASSISTANT + _reply_start(thinks)
        return ChatPrompt(text, in_reasoning=thinks and last["role"] != "system")

    def _tools(self, tools: Sequence[Json]) -> str:
        if self._tools_obstacle is not None:
            raise DsaError(f"This model takes no tools, since {self._tools_obstacle}. Download that file again.")
        values = {
            "dsml_token": DSML,
            "thinking_start_token": THINK,
            "thinking_end_token": END_THINK,
            "tool_schemas": "\n".join(_json(tool["function"]) for tool in tools),
        }
        # Not str.format, which would let the checkpoint's text reach into Python's objects.
        return "\n\n" + PLACEHOLDER.sub(lambda found: values[found[1]], self._tools_paragraph)


class _Turns:
    """Renders messages in order. The results of one message's calls share one element."""

    def __init__(self) -> None:
        self.results_due = 0
        self.has_results = False

    def render(self, message: Json, with_reasoning: bool) -> str:
        role = message["role"]
        content: str = message["content"]
        if role == "tool":
            return self._result(content, with_reasoning)
        if self.results_due and self.has_results:
            raise DsaError(f"the tool calls before it lack {self.results_due} of their results.")
        calls = message.get("tool_calls", ())
        self.results_due = len(calls)
        self.has_results = False
        if role == "system":
            return content
        if role == "user":
            return USER + content + ASSISTANT + _reply_start(with_reasoning)
        if role == "assistant":
            reasoning = message.get("reasoning_content", "") + END_THINK if with_reasoning else ""
            return reasoning + content + _calls(calls) + EOS
        raise DsaError("role must be system, developer, user, assistant or tool.")

    def _result(self, content: str, with_reasoning: bool) -> str:
        if not self.results_due:
            raise DsaError("a tool message must answer a tool call of the assistant's message before it.")
        text = f"\n<result>{content}</result>"
        if not self.has_results:
            text = "\n\n<function_results>" + text
        self.has_results = True
        self.results_due -= 1
        if not self.results_due:
            text += "\n</function_results>\n\n" + _reply_start(with_reasoning)
        return text


def _without_interrupting_system_messages(messages: Sequence[Json]) -> list[Json]:
    """The messages, each with its `number`. A system message after a user's or a tool's joins that one.

    Those two open the assistant's turn, so the system's text would stand as the assistant's own words.
    """
    groups: list[tuple[Json, list[str]]] = []
    for number, message in enumerate(messages):
        if message["role"] == "system" and groups and groups[-1][0]["role"] in ("user", "tool"):
            groups[-1][1].append(message["content"])
        else:
            groups.append((message | {"number": number}, [message["content"]]))
    return [message | {"content": "\n\n".join(texts)} for message, texts in groups]


def _reply_start(with_reasoning: bool) -> str:
    return THINK if with_reasoning else END_THINK


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise DsaError(f"A tool or an argument cannot be written as JSON: {error}.") from error


def _calls(calls: Sequence[Json]) -> str:
    if not calls:
        return ""
    lines = [f"<{DSML}function_calls>"]
    for call in calls:
        function = call["function"]
        lines.append(f'<{DSML}invoke name="{function["name"]}">')
        lines.append("\n".join(_argument(key, value) for key, value in function["arguments"].items()))
        lines.append(f"</{DSML}invoke>")
    lines.append(f"</{DSML}function_calls>")
    return "\n\n" + "\n".join(lines)


def _argument(key: str, value: Any) -> str:
    is_string = isinstance(value, str)
    text = value if is_string else _json(value)
    return f'<{DSML}parameter name="{key}" string="{_json(is_string)}">{text}</{DSML}parameter>'
