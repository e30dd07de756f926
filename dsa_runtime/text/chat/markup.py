"""How each model family writes its tool calls."""

from dataclasses import dataclass

import regex

THINK = "<think>"
END_THINK = "</think>"
DSML = "｜DSML｜"

# Every repetition is bounded, so that little text is ever held back as a possible tag.
MAX_SPACE = 64
MAX_NAME = 256  # characters in the name of a tool or of an argument
SPACE = rf"\s{{0,{MAX_SPACE}}}"
REASONING_START = regex.compile(SPACE + THINK)


@dataclass(frozen=True)
class CallSpelling:
    """The exact text around a call's name, keys and values, as the model was trained on it. Grammars demand it."""

    reserved: str  # it begins every call, so content cannot hold it
    before_first_name: str
    before_next_name: str
    after_name: str
    before_key: str
    before_string: str  # between a key and a bare string. No key can hold its first character
    before_json: str  # between a key and any other value
    call_ends: tuple[str, ...]  # any of them
    after_last_call: str

    @property
    def marks_strings(self) -> bool:
        return self.before_string != self.before_json


@dataclass(frozen=True)
class CallMarkup:
    """The tags of a tool call. Each begins with "<", and each pattern ends in fixed text or a look at it."""

    call_start: regex.Pattern[str]  # has the group `name`
    value_start: regex.Pattern[str]  # has the group `key`, and `is_string` if the markup gives the type
    value_end: str
    call_end: regex.Pattern[str]
    spelling: CallSpelling
    after_last_call: regex.Pattern[str] | None = None


# <tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
GLM_MARKUP = CallMarkup(
    call_start=regex.compile(rf"{SPACE}<tool_call>(?P<name>[^<>]{{1,{MAX_NAME}}})(?=<)"),
    value_start=regex.compile(rf"{SPACE}<arg_key>(?P<key>[^<]{{0,{MAX_NAME}}})</arg_key>{SPACE}<arg_value>"),
    value_end="</arg_value>",
    call_end=regex.compile(rf"{SPACE}</tool_call>"),
    spelling=CallSpelling(
        reserved="<tool_call>",
        before_first_name="<tool_call>",
        before_next_name="<tool_call>",
        after_name="",
        before_key="<arg_key>",
        before_string="</arg_key><arg_value>",
        before_json="</arg_key><arg_value>",
        call_ends=("</tool_call>",),
        after_last_call="",
    ),
)

# One `function_calls` element holds an `invoke` for each call, which holds a `parameter` for each argument.
DSML_MARKUP = CallMarkup(
    call_start=regex.compile(
        rf'{SPACE}(?:<{DSML}function_calls>{SPACE})?<{DSML}invoke name="(?P<name>[^"]{{1,{MAX_NAME}}})">'
    ),
    value_start=regex.compile(
        rf'{SPACE}<{DSML}parameter name="(?P<key>[^"]{{0,{MAX_NAME}}})" string="(?P<is_string>true|false)">'
    ),
    value_end=f"</{DSML}parameter>",
    call_end=regex.compile(rf"{SPACE}</{DSML}invoke>"),
    after_last_call=regex.compile(rf"{SPACE}</{DSML}function_calls>"),
    spelling=CallSpelling(
        reserved=f"<{DSML}",
        before_first_name=f'<{DSML}function_calls>\n<{DSML}invoke name="',
        before_next_name=f'\n<{DSML}invoke name="',
        after_name='">',
        before_key=f'\n<{DSML}parameter name="',
        before_string='" string="true">',
        before_json='" string="false">',
        call_ends=(f"\n</{DSML}invoke>", f"\n\n</{DSML}invoke>"),  # a call without arguments has a blank line
        after_last_call=f"\n</{DSML}function_calls>",
    ),
)
