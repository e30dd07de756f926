"""The interface of a model family's way to chat."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from dsa_runtime.errors import DsaError
from dsa_runtime.text.chat.conversation import Conversation
from dsa_runtime.text.chat.markup import GLM_MARKUP, CallMarkup

GREETING = Conversation([{"role": "user", "content": "Hello."}])  # to try a format with


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation. Its text already has the special tokens."""

    text: str
    in_reasoning: bool  # it ends inside <think>, so the reply begins as reasoning


class ChatFormat(ABC):
    """Renders conversations as prompts, and names the markup of their replies. Any thread may use it."""

    description: str  # for the user
    markup: CallMarkup

    def render(self, conversation: Conversation) -> ChatPrompt:
        prompt = self._render(conversation)
        if conversation.reasoning_effort == "none" and prompt.in_reasoning:
            raise DsaError("reasoning_effort is none, but the chat format opens the reasoning even so. Leave it out.")
        return prompt

    def summary(self) -> str:
        """One line for the user: how the model chats, or why a single message would get no reply."""
        try:
            self.render(GREETING)
        except DsaError as error:
            return f"this model cannot chat. {error}"
        return self.description

    @abstractmethod
    def _render(self, conversation: Conversation) -> ChatPrompt: ...


class NoChat(ChatFormat):
    """The format of a model that cannot chat."""

    description = "none"
    markup = GLM_MARKUP

    def _render(self, conversation: Conversation) -> ChatPrompt:
        raise DsaError(
            "The checkpoint has no chat template. Give a prompt instead of messages, or set serve.chat_template."
        )
