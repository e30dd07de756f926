"""A reply under a tool grammar, cut at every character."""

import json

import pytest

from dsa_runtime import DsaError
from dsa_runtime.text.chat.constrained_reply import ConstrainedReplyParser
from dsa_runtime.text.chat.conversation import read_messages
from dsa_runtime.text.chat.events import Arguments, CallEnd, CallStart, Content
from dsa_runtime.text.chat.reasoning import ReplyPhase
from tests.chat.test_tool_grammar import family, forced, optional  # noqa: F401
from tests.chat.tool_schemas import STRING, closed, tool

SCHEMA = closed(b={"type": "array"}, a=STRING)
ARGUMENTS = {"b": [True, -1.5e30, "é\\"], "a": 'x"\n'}
TOOLS = tool("strict", SCHEMA), tool("free", SCHEMA, strict=False)
CALLS = [("strict", ARGUMENTS), ("free", ARGUMENTS)]


def earlier_arguments(text):
    """The arguments that a template gets, when a client sends these back."""
    [message] = read_messages([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": text}}]}])
    return message["tool_calls"][0]["function"]["arguments"]


@pytest.mark.parametrize(
    ("demand", "content"),
    [(forced(*TOOLS), ""), (optional(*TOOLS, content_schema={}), ""), (optional(*TOOLS), "1 < 2")],
)
def test_a_cut_call_is_no_content_never_looks_complete_and_can_be_sent_back(family, demand, content):  # noqa: F811
    grammar = family.grammar(demand)
    text = content + family.write(CALLS)
    reserved = family.markup.spelling.reserved
    shortest = text.index(reserved) + len(reserved) if content else 1  # before that, it may yet be free text
    for length in range(shortest, len(text)):
        parser = ConstrainedReplyParser(family.markup, {"strict": SCHEMA, "free": SCHEMA}, ReplyPhase.CONTENT, grammar)
        events = parser.push(text[:length]) + parser.finish(was_cut=True)
        assert "".join(event.text for event in events if isinstance(event, Content)) == content
        for event in events:
            if isinstance(event, CallStart):
                arguments = ""
            elif isinstance(event, Arguments):
                arguments += event.text
            elif isinstance(event, CallEnd) and event.is_complete:
                assert json.loads(arguments) == ARGUMENTS
            elif isinstance(event, CallEnd):
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments or "{}")  # as clients do
                assert earlier_arguments(arguments).keys() <= ARGUMENTS.keys()


def test_earlier_arguments_keep_what_was_written():
    assert earlier_arguments('{"b": [1], "a": "rm -r /tm') == {"b": [1], "a": "rm -r /tm"}
    for text in ("rm -r", '{"a": "\ud800', "[" * 5000):
        with pytest.raises(DsaError, match="not valid JSON"):
            earlier_arguments(text)
