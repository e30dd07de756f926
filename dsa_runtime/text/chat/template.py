"""Chat through a Jinja template, as GLM's checkpoints have one."""

from inspect import signature
from typing import Any

from dsa_runtime.errors import DsaError
from dsa_runtime.text.chat.conversation import Conversation
from dsa_runtime.text.chat.format import ChatFormat, ChatPrompt
from dsa_runtime.text.chat.markup import DSML, DSML_MARKUP, END_THINK, GLM_MARKUP, THINK


class TemplateFormat(ChatFormat):
    """A template that transformers renders in Jinja's sandbox. Calls are read as GLM's, unless it writes DSML."""

    def __init__(self, tokenizer: Any, description: str) -> None:
        """`tokenizer` is transformers', and holds the template."""
        self._apply_template = tokenizer.apply_chat_template
        self._reserved_names = {"messages", *signature(self._apply_template).parameters}  # such as the template itself
        source = str(tokenizer.chat_template)
        self._takes_tools = "tools" in source
        self.markup = DSML_MARKUP if DSML in source else GLM_MARKUP
        self.description = description

    def _render(self, conversation: Conversation) -> ChatPrompt:
        if conversation.tools and not self._takes_tools:
            raise DsaError("The checkpoint's chat template has no place for tools. Leave them out.")
        variables = conversation.all_variables
        if reserved := variables.keys() & self._reserved_names:
            raise DsaError(f"{min(reserved)} is not a variable that a caller may give the chat template. Leave it out.")
        try:
            text = self._apply_template(
                list(conversation.messages),
                tools=list(conversation.tools) or None,
                tokenize=False,
                add_generation_prompt=not conversation.continue_final_message,
                continue_final_message=conversation.continue_final_message,
                **variables,
            )
        except Exception as error:  # a template can fail in any way on messages that it did not expect
            raise DsaError(f"The chat template refused the messages: {str(error)[:500]}.") from error

        if conversation.continue_final_message:
            begun = conversation.messages[-1]["content"]
            return ChatPrompt(text, in_reasoning=begun.rfind(THINK) > begun.rfind(END_THINK))
        return ChatPrompt(text, in_reasoning=text.rstrip().endswith(THINK))
