"""Answers that are a list of blocks, as Anthropic's messages and OpenAI's responses are."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.scheduler.messages import Delta
from dsa_runtime.serve.calls import Call
from dsa_runtime.serve.protocol import Answer, new_id
from dsa_runtime.serve.replies import Reply
from dsa_runtime.text.chat.events import Arguments, CallEnd, CallStart, Event, Reasoning

BlockKind = Literal["reasoning", "content", "call"]


@dataclass
class Block:
    """A stretch of reasoning or of content, or one tool call, whose text is then its arguments."""

    kind: BlockKind
    index: int
    tool_name: str = ""
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(Answer):
    """Groups one reply's events into blocks, of which one at a time is open. A subclass writes the stream's text."""

    def __init__(self, call: Call, results: OutputCollector, shows_reasoning: bool = True) -> None:
        self.reply = Reply(call, results)
        self.blocks: list[Block] = []
        self.has_begun = False
        self._shows_reasoning = shows_reasoning
        self._open_block: Block | None = None

    @abstractmethod
    def write_beginning(self) -> str: ...

    @abstractmethod
    def write_block_start(self, block: Block) -> str: ...

    @abstractmethod
    def write_block_text(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def write_block_end(self, block: Block) -> str: ...

    def add(self, number: int, first: int, deltas: Sequence[Delta]) -> str:
        written = [self.begin()]
        for event in self.reply.read(deltas):
            if self._shows_reasoning or not isinstance(event, Reasoning):
                written.append(self._take(event))
        if self.reply.ending is not None:
            written.append(self._close_block(is_complete=self.reply.ending != "length"))
        return "".join(written)

    def begin(self) -> str:
        """The stream's beginning, unless it has been written."""
        if self.has_begun:
            return ""
        self.has_begun = True
        return self.write_beginning()

    def _take(self, event: Event) -> str:
        if isinstance(event, CallStart):
            return self._start_block("call", event.name)
        if isinstance(event, CallEnd):
            return self._close_block(event.is_complete)
        if isinstance(event, Arguments):
            return self._add_text("call", event.text)
        return self._add_text("reasoning" if isinstance(event, Reasoning) else "content", event.text)

    def _add_text(self, kind: BlockKind, text: str) -> str:
        written = ""
        if self._open_block is None or self._open_block.kind != kind:
            written = self._start_block(kind)
        block = self.blocks[-1]
        block.pieces.append(text)
        return written + self.write_block_text(block, text)

    def _start_block(self, kind: BlockKind, tool_name: str = "") -> str:
        written = self._close_block(is_complete=True)
        self._open_block = Block(kind, len(self.blocks), tool_name)
        self.blocks.append(self._open_block)
        return written + self.write_block_start(self._open_block)

    def _close_block(self, is_complete: bool) -> str:
        block = self._open_block
        if block is None:
            return ""
        self._open_block = None
        block.is_complete = is_complete
        return self.write_block_end(block)
