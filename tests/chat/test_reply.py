import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsa_runtime.text.chat.events import Arguments, CallEnd, CallStart
from dsa_runtime.text.chat.markup import DSML_MARKUP, GLM_MARKUP
from dsa_runtime.text.chat.reasoning import ReplyPhase
from dsa_runtime.text.chat.reply import ReplyParser
from tests.chat.replies import D, dsml_calls, glm_calls, parsed
from tests.chat.replies import glm_call as call

PROPERTIES = {"city": {"type": "string"}, "zip": {"anyOf": [{"type": "string"}]}, "days": {"type": "integer"}}
PROPERTIES |= {"note": {"type": ["string", "null"]}, "code": {"$ref": "#/$defs/code"}, "one": {"const": "1"}}
TOOLS = {"find": {"properties": PROPERTIES, "$defs": {"code": {"enum": ["7"], "$ref": "#/$defs/code"}}}}
TOOLS |= {name: {} for name in ("now", "f", "g", "reset", "erase", "write")}
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
FAMILIES = {"glm": (GLM_MARKUP, glm_calls), "dsml": (DSML_MARKUP, dsml_calls)}


def cuts(text):
    return [list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]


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
        (
            "Use <tool_call>NAME</tool_call> to call.",
            False,
            TOOLS,
            [("content", "Use <tool_call>NAME</tool_call> to call.")],
        ),
        (call("other", a=call("reset")), False, TOOLS, [("content", call("other", a=call("reset")))]),
        (f"Maybe {call('erase')} but no", True, TOOLS, [("reasoning", f"Maybe {call('erase')} but no")]),
        (f"{call('erase')} no {call('g')}\n", True, TOOLS, [("reasoning", f"{call('erase')} no"), ("g", {})]),
        (
            f"{call('f', a=1)} and {call('g', b=2)}.",
            False,
            TOOLS,
            [("f", {"a": 1}), ("content", " and"), ("g", {"b": 2}), ("content", ".")],
        ),
        ("a" + " " * 70 + call("f"), False, TOOLS, [("content", "a" + " " * 6), ("f", {})]),
    ],
)
def test_cut_at_every_position(text, thinking, tools, expected):
    for parts in cuts(text):
        assert parsed(parts, GLM_MARKUP, tools, thinking) == expected, parts


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "quote",
    [
        lambda write: "Example: <tool_call>reset</tool_call> done",
        lambda write: "Example: " + write([("erase", {"path": "data", "n": 1}), ("reset", {})]) + " done",
        lambda write: write([("erase", {"path": write([("reset", {"a": "b"})])})]),
        lambda write: write([("erase", {"path": "MARK"})]).partition("MARK")[0],
        lambda write: write([("erase", {"path": "MARK"})]).partition("MARK")[2] + " done",
        lambda write: f"</think><think></arg_value></{D}parameter>",
    ],
)
def test_markup_quoted_in_an_argument_is_its_text(family, quote):
    markup, write = FAMILIES[family]
    calls = [("write", {"text": quote(write), "mode": 1})]
    for parts in cuts(write(calls))[::7]:
        assert parsed(parts, markup, TOOLS) == calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_that_a_limit_cuts_makes_no_call_that_was_only_considered_or_quoted(family):
    markup, write = FAMILIES[family]
    erase = write([("erase", {"path": "data"})])
    considered = f"Maybe {erase} but no"
    for length in range(1, len(considered) + 1):
        text = considered[:length]
        assert parsed([text], markup, TOOLS, in_reasoning=True, was_cut=True) == [("reasoning", text)]
    quoted = write([("write", {"text": f"Say {erase}{erase} END"})])
    for length in range(1, quoted.index("END")):
        assert parsed([quoted[:length]], markup, TOOLS, was_cut=True) == [("content", quoted[:length])]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_string_streams_as_it_is_written(family):
    markup, write = FAMILIES[family]
    before, _, after = write([("find", {"note": "MARK"})]).partition("MARK")
    parser = ReplyParser(markup, TOOLS, ReplyPhase.START)
    assert parser.push(before + "a") == [CallStart("find"), Arguments('{"note": "a')]
    assert parser.push('"b"\n') == [Arguments('\\"b\\"\\n')]
    *arguments, end = parser.push(after) + parser.finish(was_cut=False)
    assert "".join(event.text for event in arguments) == '"}'
    assert isinstance(end, CallEnd) and end.is_complete


def tagged(kind, value_schema):
    return {"properties": {"kind": {"const": kind}, "v": value_schema}}


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (
            {"oneOf": [{"properties": {"zip": STRING}}, {"properties": {"version": STRING}}]},
            {"zip": "10115", "version": "1.10"},
        ),
        ({"oneOf": [tagged("a", STRING), tagged("b", INTEGER)]}, {"kind": "b", "v": 1}),
        ({"oneOf": [tagged("a", STRING), tagged("b", INTEGER)]}, {"v": 1, "kind": "b"}),
        ({"oneOf": [tagged("a", STRING), tagged("b", INTEGER)]}, {"v": "1", "kind": "a"}),
        ({"if": tagged("a", {}), "then": tagged("a", STRING), "else": tagged("b", INTEGER)}, {"v": 1, "kind": "b"}),
        ({"properties": {"v": {"enum": ["a", 1]}}}, {"v": 1}),
        ({"properties": {"v": {"enum": list(map(str, range(3000)))}}}, {"v": "2999"}),
        ({"properties": {"v": {"allOf": [{"type": ["string", "integer"]}, INTEGER]}}}, {"v": 1}),
        ({"properties": {"v": {"$ref": "#/$defs/a~1b/0"}}, "$defs": {"a/b": [STRING]}}, {"v": "1"}),
        ({"patternProperties": {"(": STRING, "(a{9999}){9999}": STRING}, "$ref": "#/x", "anyOf": 3}, {"v": 1}),
    ],
)
def test_the_schema_decides_an_arguments_type(schema, arguments):
    assert parsed(call("f", **arguments), GLM_MARKUP, {"f": schema}) == [("f", arguments)]


def test_a_schema_whose_references_multiply_is_read_only_so_far():
    levels = {str(level): {"anyOf": [{"$ref": f"#/$defs/{level + 1}"} for _ in range(9)]} for level in range(50)}
    schema = {"$defs": levels, "$ref": "#/$defs/0"}
    assert parsed([call("f", a=1)], GLM_MARKUP, {"f": schema}) == [("f", {"a": 1})]


FRAGMENTS = [
    "1",
    "1.10",
    "true",
    "null",
    "[]",
    '"',
    "\\",
    "\n",
    " ",
    "北",
    "<",
    "a",
    "</think>",
    "<tool_call>",
    "</tool_call>",
]
FRAGMENTS += [call("reset"), call("erase", path="x", n=1), dsml_calls([("erase", {"path": "x"})])]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)
VALUES = {
    "string": TEXTS,
    "integer": st.integers(),
    "number": st.floats(allow_nan=False, allow_infinity=False),
    "boolean": st.booleans(),
    "null": st.none(),
    "array": st.lists(TEXTS, max_size=2),
    "object": st.dictionaries(TEXTS, st.integers(), max_size=2),
}


@st.composite
def schemas_and_arguments(draw):
    """Arguments, and one of the many schemas that give each its type."""
    arguments = {}
    parts = []
    definitions = {}
    for key in draw(st.lists(st.sampled_from(["a", "b", "zip code", "城"]), unique=True)):
        kind = draw(st.sampled_from(["string", "string", *VALUES]))
        value = arguments[key] = draw(VALUES[kind])
        typed = definitions[key] = {"type": kind}
        spellings = [typed, {"const": value}, {"enum": [value]}, {"allOf": [{}, typed]}, {"$ref": f"#/$defs/{key}"}]
        if value != "null":
            spellings += [{"type": [kind, "null"]}, {"anyOf": [{"type": "null"}, typed]}]
        schema = draw(st.sampled_from(spellings))
        parts.append(
            draw(st.sampled_from([{"properties": {key: schema}}, {"patternProperties": {f"^{key}$": schema}}]))
        )
    root = {draw(st.sampled_from(["allOf", "anyOf", "oneOf"])): parts}
    if draw(st.booleans()):
        definitions["root"] = root
        root = {"$ref": "#/$defs/root"}
    return root | {"$defs": definitions}, arguments


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(drawn=st.lists(schemas_and_arguments(), max_size=3), reasoning=TEXTS, size=st.integers(1, 40))
def test_random_calls_under_random_schemas_parse_back(family, drawn, reasoning, size):
    markup, write = FAMILIES[family]
    tools = TOOLS | {f"tool{number}": schema for number, (schema, _) in enumerate(drawn)}
    calls = [(f"tool{number}", arguments) for number, (_, arguments) in enumerate(drawn)]
    reasoning = "So " + reasoning.replace("</think>", "")
    text = f"{reasoning}</think>Look.{write(calls)}"
    found = parsed([text[at : at + size] for at in range(0, len(text), size)], markup, tools, in_reasoning=True)
    expected = [("reasoning", reasoning), ("content", "Look."), *calls]
    assert json.dumps(found, sort_keys=True) == json.dumps(expected, sort_keys=True)  # which tells 1 from True


DEBRIS = [*FRAGMENTS, "<think>", "f", "<arg_key>a</arg_key><arg_value>", "</arg_value>", "<tool_call>find", " " * 65]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(DEBRIS), max_size=12).map("".join), st.booleans(), st.booleans())
def test_any_text_parses_alike_whole_and_letter_by_letter(text, in_reasoning, was_cut):
    whole = parsed([text], GLM_MARKUP, TOOLS, in_reasoning, was_cut)
    assert parsed(text, GLM_MARKUP, TOOLS, in_reasoning, was_cut) == whole
