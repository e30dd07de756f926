"""Writes a tool call's arguments as one JSON object, while their text arrives."""

import json
from collections.abc import Mapping
from typing import Any

from dsa_runtime.text.chat.argument_types import allows, json_or_text

ANY_STRING = "\0"  # in no enum, so a schema that allows it allows every string
OTHER_VALUES: tuple[Any, ...] = 0, True, [], {}  # one of each type but string and null


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class ArgumentWriter:
    """The JSON of one call's arguments. Each method returns the next part of it, which may be empty.

    A string is written as it arrives. Any other value is written when it ends, since it may prove not to be JSON.
    One whose type may depend on a later argument is written last.
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.parameters = parameters  # the tool's schema
        self.texts: dict[str, str] = {}  # of the arguments that have ended
        self.postponed: dict[str, str] = {}
        self.has_members = False

        # The open argument.
        self.key = ""
        self.text = ""
        self.stated_string: bool | None = None
        self.is_string = False
        self.may_be_null = False
        self.is_streaming = False

    def start_value(self, key: str, stated_string: bool | None) -> None:
        """`stated_string` is whether the markup calls the value a string. If it does not say, the schema decides."""
        self.key = key
        self.text = ""
        self.stated_string = stated_string
        self.is_streaming = False
        if stated_string is None:
            self.is_string = self._allows(key, ANY_STRING) and not self._allows_other_types(key)
            self.may_be_null = self._allows(key, None)
        else:
            self.is_string = stated_string
            self.may_be_null = False

    def add_text(self, text: str) -> str:
        self.text += text
        if self.is_streaming:
            return _json(text)[1:-1]
        if not self.is_string or (self.may_be_null and "null".startswith(self.text)):
            return ""
        self.is_streaming = True
        return self._member(self.key, _json(self.text).removesuffix('"'))

    def end_value(self) -> str:
        self.texts[self.key] = self.text
        if self.is_streaming:
            return '"'
        if self.stated_string is not None:
            value = self.text if self.stated_string else json_or_text(self.text)
            return self._member(self.key, _json(value))
        if self._allows(self.key, self.text) and self._allows(self.key, json_or_text(self.text)):
            is_ambiguous = json_or_text(self.text) not in (self.text, None)
            if is_ambiguous:
                self.postponed[self.key] = self.text
                return ""
        return self._member(self.key, _json(self._typed(self.key, self.text)))

    def end_call(self) -> str:
        members = [self._member(key, _json(self._typed(key, text))) for key, text in self.postponed.items()]
        return "".join(members) + ("}" if self.has_members else "{}")

    def cut_call(self) -> str:
        """The end of a call that the model has not finished. Clients would take no text at all for no arguments."""
        return "" if self.has_members else "{"

    def _typed(self, key: str, text: str) -> Any:
        if text == "null" and self._allows(key, None):
            return None
        if self._allows(key, text):
            return text
        return json_or_text(text)

    def _member(self, key: str, value_json: str) -> str:
        separator = ", " if self.has_members else "{"
        self.has_members = True
        return f"{separator}{_json(key)}: {value_json}"

    def _allows(self, key: str, value: Any) -> bool:
        return allows(self.parameters, key, value, self.texts)

    def _allows_other_types(self, key: str) -> bool:
        return any(self._allows(key, value) for value in OTHER_VALUES)
