"""Writes and reads replies for the chat tests."""

import json

from dsa_runtime.text.chat.events import Arguments, CallEnd, CallStart, Reasoning, without_incomplete_call
from dsa_runtime.text.chat.reasoning import ReplyPhase
from dsa_runtime.text.chat.reply import ReplyParser

D = "｜DSML｜"


def bare(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def glm_call(name, /, **arguments):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{bare(value)}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


def glm_calls(calls):
    return "".join(glm_call(name, **arguments) for name, arguments in calls)


def dsml_calls(calls):
    lines = []
    for name, arguments in calls:
        lines.append(f'<{D}invoke name="{name}">')
        for key, value in arguments.items():
            is_string = json.dumps(isinstance(value, str))
            lines.append(f'<{D}parameter name="{key}" string="{is_string}">{bare(value)}</{D}parameter>')
        lines.append(f"</{D}invoke>")
    return "\n".join([f"\n\n<{D}function_calls>", *lines, f"</{D}function_calls>"]) if calls else ""


def parsed(parts, markup, tools, in_reasoning=False, was_cut=False):
    phase = ReplyPhase.REASONING if in_reasoning else ReplyPhase.START
    return pairs_of(ReplyParser(markup, tools, phase), parts, was_cut)


def pairs_of(parser, parts, was_cut):
    """A reply as pairs: ("reasoning", text), ("content", text), or a tool's name and its arguments."""
    events = [event for part in parts for event in parser.push(part)] + parser.finish(was_cut)
    found = []
    for event in without_incomplete_call(events):
        if isinstance(event, CallStart):
            found.append([event.name, ""])
        elif isinstance(event, Arguments):
            found[-1][1] += event.text
        elif isinstance(event, CallEnd):
            found[-1][1] = json.loads(found[-1][1])
        else:
            kind = "reasoning" if isinstance(event, Reasoning) else "content"
            if not found or found[-1][0] != kind:
                found.append([kind, ""])
            found[-1][1] += event.text
    return [tuple(pair) for pair in found]
