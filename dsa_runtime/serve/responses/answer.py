"""Writes a reply as OpenAI's response."""

import time
from collections.abc import Sequence
from itertools import count
from typing import Any

from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.serve.blocks import Block, BlockAnswer
from dsa_runtime.serve.protocol import Json, named_event, new_id
from dsa_runtime.serve.refusal import Refusal
from dsa_runtime.serve.responses.request import ResponsesCall

ID_PREFIXES = {"reasoning": "rs_", "content": "msg_", "call": "fc_"}
TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesAnswer(BlockAnswer):
    """Each block is an output item. One of reasoning or of content has a single part."""

    def __init__(self, call: ResponsesCall, collectors: Sequence[OutputCollector], model: str) -> None:
        [self.results] = collectors
        super().__init__(call, self.results)
        self.function_names = call.function_names
        self.sequence_numbers = count()
        self.head = call.repeated_fields | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "temperature": self.results.request.params.temperature,
            "top_p": self.results.request.params.top_p,
            "truncation": "disabled",
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def write_beginning(self) -> str:
        response: Json = self.head | {"status": "in_progress", "output": [], "usage": None}
        return self._event("created", response=response) + self._event("in_progress", response=response)

    def write_block_start(self, block: Block) -> str:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return self._event("output_item.added", output_index=block.index, item=item)
        written = self._event("output_item.added", output_index=block.index, item=item | {"content": []})
        return written + self._event("content_part.added", **_place(block), part=_part(block))

    def write_block_text(self, block: Block, text: str) -> str:
        return self._text_event(block, "delta", delta=text)

    def write_block_end(self, block: Block) -> str:
        item = self._item(block)
        if block.kind == "call":
            written = self._text_event(block, "done", name=item["name"], arguments=block.text)
        else:
            written = self._text_event(block, "done", text=block.text)
            written += self._event("content_part.done", **_place(block), part=_part(block))
        return written + self._event("output_item.done", output_index=block.index, item=item)

    def end(self) -> str:
        response = self.whole()
        return self._event(response["status"], response=response)

    def fail(self, refusal: Refusal) -> str:
        error = {"code": "server_error", "message": str(refusal)}
        return self.begin() + self._event("failed", response=self._response("failed") | {"error": error})

    def whole(self) -> Json:
        if self.reply.ending == "length":
            return self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("completed") | {"completed_at": int(time.time())}

    def _response(self, status: str) -> Json:
        output = [self._item(block) for block in self.blocks]
        return self.head | {"status": status, "output": output, "usage": self._usage()}

    def _usage(self) -> Json:
        input_tokens = len(self.results.request.prompt)
        return {
            "input_tokens": input_tokens,
            "input_tokens_details": {"cached_tokens": self.results.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.results.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reply.reasoning_tokens},
            "total_tokens": input_tokens + self.results.generated_tokens,
        }

    def _item(self, block: Block) -> Json:
        item: Json = {"id": _item_id(block), "status": "completed" if block.is_complete else "incomplete"}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "content":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

        function = self.function_names[block.tool_name]
        if function.namespace is not None:
            item["namespace"] = function.namespace
        call = {"type": "function_call", "call_id": f"call_{block.id}", "name": function.name, "arguments": block.text}
        return item | call

    def _text_event(self, block: Block, stage: str, **fields: Any) -> str:
        if block.kind == "content":
            fields["logprobs"] = []
        return self._event(f"{TEXT_EVENTS[block.kind]}.{stage}", **_place(block), **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(f"response.{kind}", sequence_number=next(self.sequence_numbers), **fields)


def _item_id(block: Block) -> str:
    return ID_PREFIXES[block.kind] + block.id


def _place(block: Block) -> Json:
    """The fields by which an event names a block's text."""
    place: Json = {"item_id": _item_id(block), "output_index": block.index}
    if block.kind != "call":
        place["content_index"] = 0
    return place


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
