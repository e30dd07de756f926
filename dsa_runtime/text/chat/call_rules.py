"""The Lark rules for the arguments of a tool call, in any family's markup.

llguidance's lexer takes the longest lexeme and never steps back. So a bare string and its closing tag are one lexeme,
and a bare string never begins like a JSON value that could stand in its place.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import regex

from dsa_runtime.errors import DsaError, blame
from dsa_runtime.text.chat.argument_values import Values, allowed_values
from dsa_runtime.text.chat.lark import ANY_TEXT, all_of, any_of, beginning_with, literal, other_than, text_without
from dsa_runtime.text.chat.markup import MAX_NAME, CallMarkup
from dsa_runtime.text.chat.tool_schema import Argument
from dsa_runtime.text.grammar import MAX_GRAMMAR_BYTES, json_schema_text

# Where the markup marks no strings, a value is JSON if it is such a scalar, or begins with such a bracket.
JSON_SCALARS = {
    "null": r"null",
    "boolean": r"(true|false)",
    "integer": r"-?(0|[1-9][0-9]*)",
    "number": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?",
}
JSON_BRACKETS = {"array": r"\[", "object": r"\{"}


@dataclass(frozen=True)
class ArgumentRules:
    """The grammar of one tool's arguments, and what their reader must know of it."""

    start: str  # the name of the rule for all arguments
    lark: str
    json_beginnings: Mapping[str | None, regex.Pattern[str]]  # by key, with None for all keys that are not named

    def json_beginning(self, key: str) -> regex.Pattern[str]:
        """What a value begins with if it is JSON, and never if it is a bare string."""
        return self.json_beginnings[key if key in self.json_beginnings else None]


def shared_terminals(markup: CallMarkup) -> str:
    """The terminals that the rules of all tools use."""
    return f"BARE: {text_without(markup.value_end)}\nVALUE_END: {literal(markup.value_end)}\n"


def free_argument_rules(rule: str, markup: CallMarkup) -> str:
    """The rule for arguments with any keys and any text."""
    spelling = markup.spelling
    before_value = any_of([literal(spelling.before_string), literal(spelling.before_json)])
    return (
        f"{rule}: (FREE_KEY FREE_VALUE)*\n"
        f"FREE_KEY: {literal(spelling.before_key)} {_any_key(markup)} {before_value}\n"
        f"FREE_VALUE: BARE VALUE_END\n"
    )


def argument_rules(rule: str, arguments: Sequence[Argument], markup: CallMarkup) -> ArgumentRules:
    """The rule for arguments that follow their schemas, in their order."""
    named_keys = [argument.key for argument in arguments if argument.key is not None]
    sequence = []
    lark = ""
    json_beginnings = {}
    for number, argument in enumerate(arguments):
        place = "additionalProperties" if argument.key is None else f"the argument {argument.key[:MAX_NAME]}"
        with blame(place):
            values = allowed_values(argument.schema)
            if values.strings is None and not values.json_types:
                if argument.is_required:
                    raise DsaError("no value can satisfy it.")
                continue
            key = _key(argument.key, named_keys, markup)

        argument_rule = f"{rule}_{number}"
        sequence.append(argument_rule + _repetition(argument))
        lark += _one_argument(argument_rule, key, argument, values, markup)
        json_beginnings[argument.key] = regex.compile(_json_beginning(values) or "(?!)")
        if len(lark) > MAX_GRAMMAR_BYTES:
            raise DsaError(f"its grammar has more than {MAX_GRAMMAR_BYTES:,} bytes. Shorten its schema.")
    return ArgumentRules(rule, f"{rule}: {' '.join(sequence) or literal('')}\n{lark}", json_beginnings)


def _one_argument(rule: str, key: str, argument: Argument, values: Values, markup: CallMarkup) -> str:
    spelling = markup.spelling
    terminal = rule.upper()
    alternatives = []
    lines = []
    if values.strings is not None:
        alternatives.append(f"{terminal}_STRING_KEY {terminal}_STRING")
        lines.append(f"{terminal}_STRING_KEY: {literal(spelling.before_key)} {key} {literal(spelling.before_string)}")
        lines.append(f"{terminal}_STRING: {_bare_string(values, markup)}")
    if values.json_types:
        schema = argument.schema | {"type": sorted(values.json_types)}
        alternatives.append(f"{terminal}_JSON_KEY {rule}_json VALUE_END")
        lines.append(f"{terminal}_JSON_KEY: {literal(spelling.before_key)} {key} {literal(spelling.before_json)}")
        lines.append(f"{rule}_json: %json {json_schema_text(schema)}")
    return "\n".join([f"{rule}: {' | '.join(alternatives)}", *lines, ""])


def _bare_string(values: Values, markup: CallMarkup) -> str:
    """A string with its closing tag."""
    text = "BARE" if values.strings == ANY_TEXT else f"(BARE & {values.strings})"
    if markup.spelling.marks_strings or not values.json_types:
        return f"{text} VALUE_END"
    like_json = [f"/{scalar}/" for scalar in _json_scalars(values)]
    like_json.append(beginning_with(f"/{_json_beginning(values)}/"))
    return f"{all_of([text, other_than(any_of(like_json))])} VALUE_END"


def _json_scalars(values: Values) -> list[str]:
    return [pattern for name, pattern in JSON_SCALARS.items() if name in values.json_types]


def _json_beginning(values: Values) -> str:
    """A pattern for how the values that are no strings begin. The "<" after a scalar is that of its closing tag."""
    scalars = [f"{scalar}<" for scalar in _json_scalars(values)]
    brackets = [pattern for name, pattern in JSON_BRACKETS.items() if name in values.json_types]
    return "|".join(scalars + brackets)


def _repetition(argument: Argument) -> str:
    if argument.key is None:
        return "*"
    return "" if argument.is_required else "?"


def _key(key: str | None, named_keys: Sequence[str], markup: CallMarkup) -> str:
    if key is None:
        if not named_keys:
            return _any_key(markup)
        return all_of([_any_key(markup), other_than(any_of(map(literal, named_keys)))])
    end_of_key = markup.spelling.before_string[0]
    if len(key) > MAX_NAME or end_of_key in key:
        raise DsaError(f"in this model's calls a key has at most {MAX_NAME} characters, and no {end_of_key}.")
    return literal(key)


def _any_key(markup: CallMarkup) -> str:
    return f"/[^{markup.spelling.before_string[0]}]{{1,{MAX_NAME}}}/"
