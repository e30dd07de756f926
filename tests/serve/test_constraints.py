"""Penalties, formats and tool choices in each protocol's fields, against the embedded model."""

import json
import re

import httpx
import pytest
from jsonschema import validate

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.text.constraint import Constraint
from tests.chat.replies import glm_call
from tests.chat.tool_schemas import STRING, closed
from tests.marks import slow
from tests.serve.test_api import script

MESSAGES = [{"role": "user", "content": "import os"}]
BODIES = {
    "completions": {"prompt": "import os", "max_tokens": 100},
    "chat/completions": {"messages": MESSAGES, "max_tokens": 100},
    "responses": {"input": MESSAGES, "max_output_tokens": 100},
    "messages": {"messages": MESSAGES, "max_tokens": 100},
}
CHATS = ["chat/completions", "responses", "messages"]
CITY = closed(city={"enum": ["Köln", "東京"]})
UNENFORCEABLE = closed(a={"type": "array", "uniqueItems": True})
UNTHINKING = {"chat_template_kwargs": {"enable_thinking": False}}
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture
def post(agent_server):
    def post(route, **fields):
        body = json.dumps(BODIES[route] | UNTHINKING | {"seed": 0} | fields)
        return httpx.post(f"{agent_server[0]}/v1/{route}", content=body, headers={"x-api-key": "secret"}, timeout=60)

    return post


@pytest.fixture
def allows(agent_server, post, monkeypatch):
    """Whether the masks of a request would let the model say this text and then end."""
    served = agent_server[1]

    def allows(route, text, /, **fields):
        requests = []
        script(served, monkeypatch, "")
        scripted = served.core.add_request
        monkeypatch.setattr(served.core, "add_request", lambda given: scripted(requests.append(given) or given))
        post(route, **fields).raise_for_status()
        constraint = Constraint(requests[0].grammar, [])
        tokens = served.core.inputs.tokenizer.encode(text, special_tokens=False)
        [mask] = constraint.masks([], [tokens])
        return mask is not None and bool(mask[0] & 1)

    return allows


def reply_of(route, answer):
    """An answer's content, and its calls as pairs of a name and arguments."""
    body = answer.raise_for_status().json()
    if route == "completions":
        return body["choices"][0]["text"], []
    if route == "messages":
        text = "".join(block["text"] for block in body["content"] if block["type"] == "text")
        return text, [(block["name"], block["input"]) for block in body["content"] if block["type"] == "tool_use"]
    if route == "responses":
        text = "".join(item["content"][0]["text"] for item in body["output"] if item["type"] == "message")
        calls = [item for item in body["output"] if item["type"] == "function_call"]
    else:
        message = body["choices"][0]["message"]
        text = message["content"] or ""
        calls = [call["function"] for call in message.get("tool_calls", ())]
    return text, [(call["name"], json.loads(call["arguments"])) for call in calls]


def with_format(route, schema):
    if route == "responses":
        return {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}
    if route == "messages":
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}


def with_tools(route, schema=CITY, strict=False):
    """The tools f and g."""
    functions = [{"name": name, "parameters": schema, "strict": strict} for name in "fg"]
    if route == "messages":
        return {"tools": [{"name": name, "input_schema": schema, "strict": strict} for name in "fg"]}
    if route == "responses":
        return {"tools": [{"type": "function"} | function for function in functions]}
    return {"tools": [{"type": "function", "function": function} for function in functions]}


def required(route):
    return {"type": "any"} if route == "messages" else "required"


def named(route, name):
    if route == "chat/completions":
        return {"type": "function", "function": {"name": name}}
    return {"type": "tool" if route == "messages" else "function", "name": name}


def test_penalties_reach_the_engine_from_every_route(post):
    settings = [
        {},
        {"repetition_penalty": 3.0},
        {"frequency_penalty": 2.0},
        {"presence_penalty": -2.0},
        {"logit_bias": {"70": 100}},
        {"logit_bias": {"0": 100}, "min_tokens": 3},
    ]
    with Engine.from_overrides(["model.dtype=float32", "spec=none"]) as control:
        for route in BODIES:
            prompt = "import os" if route == "completions" else "[user:import os]</think>"
            params = [SamplingParams(max_tokens=16, **each) for each in settings]
            expected = [output.text for output in control.generate([prompt] * len(params), params)]
            length = {"max_output_tokens" if route == "responses" else "max_tokens": 16}
            assert len(set(expected)) >= len(settings) - 1
            assert [reply_of(route, post(route, temperature=0, **length, **each))[0] for each in settings] == expected


@pytest.mark.parametrize("route", BODIES)
def test_a_schema_holds_on_every_route(post, route):
    validate(json.loads(reply_of(route, post(route, **with_format(route, CITY)))[0]), CITY)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"json": json.dumps({"const": [1]}), "regex": None}}, r"\[\s*1\s*\]"),
        ({"structured_outputs": {"regex": " é[0-9]{3}\n", "disable_any_whitespace": False}}, " é[0-9]{3}\n"),
        ({"structured_outputs": {"choice": ['<think>"a"', "<think>🙂|"]}}, r'<think>("a"|🙂\|)'),
        ({"structured_outputs": {"grammar": 'root ::= "x" digit\ndigit ::= [0-9]'}}, "x[0-9]"),
        ({"guided_json": {"const": True}}, "true"),
        ({"guided_regex": "ab?"}, "ab?"),
        ({"guided_choice": ["", "yes"]}, "(yes)?"),
        ({"guided_grammar": 'start: "::=" /[0-9]/'}, "::=[0-9]"),
        ({"json_schema": '{"const": null}'}, "null"),
        ({"regex": "x"}, "x"),
        ({"ebnf": 'root ::= "a" | "b"'}, "a|b"),
    ],
)
@pytest.mark.parametrize("route", ["completions", *map(slow, CHATS)])
def test_the_peers_fields(post, route, fields, pattern):
    assert re.fullmatch(pattern, reply_of(route, post(route, **fields))[0])


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"response_format": {"type": "json_object"}}),
        ("responses", {"text": {"format": {"type": "json_object"}}}),
        ("completions", {"structured_outputs": {"json_object": True}}),
        ("messages", {"output_format": {"type": "json_schema", "schema": {"type": "object"}}}),
    ],
)
def test_json_mode_takes_any_object(allows, route, fields):
    assert [allows(route, text, **fields) for text in ('{"a": [1]}', "[1]", "{")] == [True, False, False]


@pytest.mark.parametrize("route", CHATS)
def test_a_constraint_starts_after_the_reasoning(allows, route):
    fields = with_format(route, CITY)
    content = '{"city": "Köln"}'
    assert allows(route, f"Why.</think>{content}", **fields, **THINKING)
    assert not allows(route, content, **fields, **THINKING)
    assert not allows(route, f"<think>Why.</think>{content}", **fields)


@pytest.mark.parametrize("route", CHATS)
def test_a_format_with_tools_gives_a_call_or_whole_content(agent_server, post, allows, monkeypatch, route):
    fields = with_format(route, closed(a=STRING)) | with_tools(route) | THINKING
    content = json.dumps({"a": f" <think>{glm_call('f')}</think> "})
    assert not allows(route, "</think>Hello", **fields)
    for text, expected in [(content, (content, [])), (glm_call("g", city="x"), ("", [("g", {"city": "x"})]))]:
        reasoned = f"{glm_call('f')}</think>{text}"
        assert allows(route, reasoned, **fields)
        script(agent_server[1], monkeypatch, reasoned)
        assert reply_of(route, post(route, **fields)) == expected


@pytest.mark.parametrize("route", CHATS)
def test_tool_choices(allows, route):
    f = glm_call("f", city="Köln")
    g = glm_call("g", city="東京")
    texts = ["Hello", f, g, f + g, "Hello" + glm_call("f", city="Bonn")]

    def allowed(**fields):
        return [text for text in texts if allows(route, text, **with_tools(route) | fields)]

    single = {"parallel_tool_calls": False}
    if route == "messages":
        single = {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    assert allowed(tool_choice=required(route)) == [f, g, f + g]
    assert allowed(tool_choice=named(route, "g")) == [g]
    assert allowed(**single) == ["Hello", f, g, texts[-1]]
    assert allowed(**with_tools(route, strict=True)) == ["Hello", f, g, f + g]
    if route == "responses":
        only_g = {"type": "allowed_tools", "mode": "auto", "tools": [named(route, "g")]}
        assert allowed(tool_choice=only_g) == ["Hello", g]
    if route == "chat/completions":
        only_g = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named(route, "g")]}}
        assert allowed(tool_choice=only_g) == [g]


def test_plain_tools_have_no_grammar(agent_server, post, monkeypatch):
    monkeypatch.setattr("dsa_runtime.text.grammar.GrammarCompiler.compile", None)
    script(agent_server[1], monkeypatch, "Hello")
    for route in CHATS:
        assert reply_of(route, post(route, **with_tools(route))) == ("Hello", [])


def test_a_number_beyond_floats_stays_json(agent_server, post, monkeypatch):
    script(agent_server[1], monkeypatch, glm_call("f", a="-1e999"))
    fields = with_tools("messages", closed(a={"type": "number"}), strict=True)
    assert "Infinity" not in post("messages", **fields).raise_for_status().text


CHAT = "chat/completions"


def json_format(**keys):
    return {"response_format": {"type": "json_schema"} | keys}


def one_tool(**keys):
    return {"tools": [{"type": "function", "function": {"name": "f"} | keys}]}


def test_a_misplaced_schema_of_a_plain_tool_is_logged(post, caplog):
    post(CHAT, **one_tool(input_schema=CITY), max_tokens=1).raise_for_status()
    assert "tools.function.input_schema" in caplog.text


@pytest.mark.parametrize(
    ("route", "fields", "beginning"),
    [
        (CHAT, with_format(CHAT, UNENFORCEABLE), "response_format cannot be enforced: .*uniqueItems"),
        (CHAT, with_format(CHAT, UNENFORCEABLE) | with_tools(CHAT), "response_format cannot be enforced"),
        ("responses", with_format("responses", UNENFORCEABLE), "text.format cannot be enforced"),
        ("messages", with_format("messages", UNENFORCEABLE), "output_config.format cannot be enforced"),
        ("completions", {"guided_regex": "("}, "guided_regex cannot be enforced: .*unclosed group.$"),
        ("completions", {"guided_json": {"oneOf": [{}, {}]}}, "guided_json cannot be enforced: .*oneOf.*anyOf"),
        ("completions", {"structured_outputs": {"regex": "a" * 300_000}}, "structured_outputs.regex has 300,000 bytes"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format of the type json_schema needs"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format.type: .* not 'structural_tag'"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format of the type json_schema needs"),
        (CHAT, {"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag is not supported"),
        (CHAT, {"regex": "a", "ebnf": "b"}, "regex and ebnf cannot be used together"),
        (CHAT, {"json_schema": "{"}, "json_schema is not valid JSON"),
        (CHAT, {"guided_choice": []}, "guided_choice takes 1 to"),
        (CHAT, {"guided_choice": ["\ud800"]}, "guided_choice cannot be enforced"),
        (CHAT, {"ebnf": "root ::= missing"}, "ebnf is not valid GBNF: .*missing"),
        (CHAT, {"ebnf": "root ::= " + "a " * 10_000}, "ebnf may have at most 16,384"),
        (CHAT, {"regex": "a"} | with_tools(CHAT), "regex cannot be used with tools"),
        (CHAT, with_tools(CHAT, UNENFORCEABLE, strict=True), "The strict tool f cannot be enforced: .*uniqueItems"),
        (CHAT, {"tool_choice": named(CHAT, "h")} | with_tools(CHAT), "tool_choice names h, which is not in tools"),
        (CHAT, json_format(json_schema=CITY), "response_format.json_schema has the key type, .* the key schema"),
        (CHAT, json_format(json_schema={"parameters": CITY}), "response_format.json_schema has the key parameters"),
        (CHAT, json_format(json_schema={"name": "a"}, schema=CITY), "response_format has the key schema"),
        (CHAT, json_format(type="json_object", schema=CITY), "response_format has the key schema, .*json_schema"),
        (CHAT, json_format(type="text", json_schema={"schema": CITY}), "response_format has the key json_schema"),
        ("responses", {"text": {"format": {"type": "json_object", "schema": CITY}}}, "text.format has the key schema"),
        ("responses", {"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "text.format .* key schema"),
        ("responses", {"text": {"schema": CITY}}, "text has the key schema, .*text.format"),
        ("messages", {"output_config": {"schema": CITY}}, "output_config has the key schema, .*output_config.format"),
        (CHAT, {"guided_json": {"name": "a", "schema": CITY}}, "guided_json has the key schema, .* itself"),
        (CHAT, one_tool(input_schema=CITY, strict=True), "The tool f has the key input_schema, .*parameters"),
        (CHAT, one_tool(schema=CITY) | {"tool_choice": "required"}, "The tool f has the key schema"),
        ("responses", {"tools": [{"type": "function", "name": "f", "schema": CITY}]}, "The tool f has the key schema"),
        (CHAT, {"tool_choice": "any"}, "tool_choice: Input should be 'auto', 'none' or 'required', not 'any'"),
        (CHAT, {"tool_choice": {"type": "function", "name": "f"}}, "tool_choice.function: Field required"),
        (CHAT, {"tool_choice": {"type": ["tool"]}}, "tool_choice: Input should be .* an object of the type function"),
        ("responses", {"tool_choice": named(CHAT, "f")}, "tool_choice.name: Field required"),
        ("messages", {"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "messages.0.content.0.text: "),
        (CHAT, {"frequency_penalty": 3}, "frequency_penalty must be"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_a_refusal_names_the_field_that_was_sent(post, route, fields, beginning):
    answer = post(route, **fields)
    assert answer.status_code == 400
    assert re.match(beginning, answer.json()["error"]["message"])
    assert not re.search(r"at \d+\(\d+\)|\d \| |%json|x-guidance|coerce_one_of", answer.json()["error"]["message"])
