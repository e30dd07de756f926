import json
from itertools import groupby

import pytest

from dsa_runtime.serve.reply import ReplyParser

PROPERTIES = {"city": {"type": "string"}, "zip": {"anyOf": [{"type": "string"}]}, "days": {"type": "integer"}}
PROPERTIES |= {"note": {"type": ["string", "null"]}, "code": {"$ref": "#/$defs/code"}, "one": {"const": "1"}}
TOOLS = {"find": {"properties": PROPERTIES, "$defs": {"code": {"enum": ["7"], "$ref": "#/$defs/code"}}}}


def call(name, **arguments):
    pairs = "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
    return f"<tool_call>{name}{pairs}</tool_call>"


def parsed(parts, thinking, tools):
    parser, found = ReplyParser(thinking, tools), []
    for kind, group in groupby([p for part in parts for p in parser.push(part)] + parser.finish(), lambda p: p.kind):
        pieces = list(group)
        if kind == "call":
            found += [(piece.name, json.loads(piece.text)) for piece in pieces]
        else:
            found.append((kind, "".join(piece.text for piece in pieces)))
    return found


@pytest.mark.parametrize(
    ("text", "thinking", "tools", "expected"),
    [
        ("a < b </think> c ", True, {}, [("reasoning", "a < b "), ("content", " c ")]),
        ("\n<think>a</think>b<think>", False, {}, [("reasoning", "a"), ("content", "b<think>")]),
        (" <thin ice", False, TOOLS, [("content", " <thin ice")]),
        ("<thi", False, {}, [("content", "<thi")]),
        ("cut </thi", True, TOOLS, [("reasoning", "cut </thi")]),
        ("a b \n", False, TOOLS, [("content", "a b \n")]),
        (call("find"), False, {}, [("content", call("find"))]),
        (
            "r</think>Look:\n" + call("find", city="北京 <b>", zip=123, days=3) + "\n" + call("now") + "\n",
            True,
            TOOLS,
            [
                ("reasoning", "r"),
                ("content", "Look:"),
                ("find", {"city": "北京 <b>", "zip": "123", "days": 3}),
                ("now", {}),
            ],
        ),
        (
            "r<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>[1, null]</arg_value>\n</tool_call>",
            True,
            TOOLS,
            [("reasoning", "r"), ("f", {"a": [1, None]})],
        ),
        (
            call("find", city="null", note="null", code=7, one=1),
            False,
            TOOLS,
            [("find", {"city": "null", "note": None, "code": "7", "one": "1"})],
        ),
        (f"a {call('f')} b</think>c", True, TOOLS, [("reasoning", f"a {call('f')} b"), ("content", "c")]),
        ("a <tool_call> b", True, TOOLS, [("reasoning", "a <tool_call> b")]),
        ("<tool_call>f<arg_key>" + call("g"), False, TOOLS, [("content", "<tool_call>f<arg_key>"), ("g", {})]),
        (call("f", a="NaN", b="1e999", c="x\ny"), False, TOOLS, [("f", {"a": "NaN", "b": "1e999", "c": "x\ny"})]),
        ("a " + call("find", city="x")[:-3], False, TOOLS, [("content", "a " + call("find", city="x")[:-3])]),
        ("<tool_call>f<arg_key>a</tool_call> b", False, TOOLS, [("content", "<tool_call>f<arg_key>a</tool_call> b")]),
    ],
)
def test_cut_at_every_position(text, thinking, tools, expected):
    for parts in (list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))):
        assert parsed(parts, thinking, tools) == expected, parts
