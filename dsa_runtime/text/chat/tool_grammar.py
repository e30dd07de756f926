"""The grammar of a reply that may call tools, or must, in its family's own markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dsa_runtime.text.chat.call_rules import ArgumentRules, free_argument_rules, shared_terminals
from dsa_runtime.text.chat.conversation import Json
from dsa_runtime.text.chat.enforced_tools import Compiler, enforced_tools
from dsa_runtime.text.chat.lark import all_of, any_of, beginning_with, literal, other_than, text_without
from dsa_runtime.text.chat.markup import END_THINK, MAX_SPACE, THINK, CallMarkup
from dsa_runtime.text.grammar import json_schema_text
from dsa_runtime.text.schema_narrowing import narrowed


@dataclass(frozen=True)
class CallDemand:
    """What a request demands of its reply's tool calls."""

    tools: Sequence[Json]  # those that may be called, from `read_tools`
    is_forced: bool
    allows_parallel_calls: bool
    content_schema: Mapping[str, Any] | None = None  # for a reply that makes no call

    @property
    def allows_free_text(self) -> bool:
        return not self.is_forced and self.content_schema is None


@dataclass(frozen=True)
class ToolGrammar:
    """A reply's grammar, and what its parser must know of it."""

    lark: str
    allows_free_text: bool  # before the calls. Otherwise the reply is either calls or content
    arguments: Mapping[str, ArgumentRules]  # of the tools whose schemas it enforces, by name


def tool_grammar(demand: CallDemand, markup: CallMarkup, in_reasoning: bool, compiler: Compiler) -> ToolGrammar:
    """`in_reasoning` says that the prompt has opened the reasoning, so the grammar begins after that."""
    functions = {tool["function"]["name"]: tool["function"] for tool in demand.tools}
    arguments = enforced_tools(functions, demand.is_forced, markup, compiler)
    lark = _reply_rules(demand, markup, in_reasoning)
    lark += _call_rules(list(functions), arguments, markup)
    return ToolGrammar(lark, demand.allows_free_text, arguments)


def _reply_rules(demand: CallDemand, markup: CallMarkup, in_reasoning: bool) -> str:
    spelling = markup.spelling
    calls = "call"
    if demand.allows_parallel_calls:
        calls += f" ({literal(spelling.before_next_name)} call)*"
    if spelling.after_last_call:
        calls += f" {literal(spelling.after_last_call)}"
    first_opening = literal(spelling.before_first_name)

    if not demand.allows_free_text:
        rules = f"calls: OPENING {calls}\nOPENING: /\\n{{0,2}}/ {first_opening}\n"
        if demand.is_forced:
            return f"start: calls\n{rules}"
        assert demand.content_schema is not None
        content = json_schema_text(narrowed(demand.content_schema))
        return f"start: calls | content\n{rules}content: %json {content}\n"

    # The text and the opening of the first call are one lexeme, since a lexer that never steps back needs that.
    rules = f"reply: (SOME_TEXT | OPENING {calls})?\nSOME_TEXT: TEXT & /(?s:.+)/\nOPENING: TEXT {first_opening}\n"
    text = text_without(spelling.reserved)
    if in_reasoning:
        return f"start: reply\n{rules}TEXT: {text}\n"
    think = f"/\\s{{0,{MAX_SPACE}}}/ {literal(THINK)}"
    return (
        f"start: REASONING? reply\n{rules}"
        f"REASONING: {think} {text_without(END_THINK)} {literal(END_THINK)}\n"
        f"TEXT: {all_of([text, other_than(beginning_with(think))])}\n"
    )


def _call_rules(names: Sequence[str], arguments: Mapping[str, ArgumentRules], markup: CallMarkup) -> str:
    """The rule `call`, which begins with the tool's name."""
    spelling = markup.spelling
    alternatives = []
    rules = shared_terminals(markup)
    for name, enforced in arguments.items():
        alternatives.append(f"{literal(name + spelling.after_name)} {enforced.start}")
        rules += enforced.lark

    free_names = [literal(name + spelling.after_name) for name in names if name not in arguments]
    if free_names:
        alternatives.append("FREE_NAME free_arguments")
        rules += f"FREE_NAME: {any_of(free_names)}\n"
        rules += free_argument_rules("free_arguments", markup)
    return f"call: {any_of(alternatives)} CALL_END\nCALL_END: {any_of(map(literal, spelling.call_ends))}\n{rules}"
