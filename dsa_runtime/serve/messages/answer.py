"""Writes a reply as Anthropic's message, and an error in Anthropic's shape."""

import json
import sys
from collections.abc import Sequence

from dsa_runtime.engine.output_processor import OutputCollector
from dsa_runtime.serve.blocks import Block, BlockAnswer
from dsa_runtime.serve.messages.request import MessagesCall
from dsa_runtime.serve.protocol import Json, named_event, new_id
from dsa_runtime.serve.refusal import Refusal

ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
# For each kind of block: the type of its deltas, and the key of their text.
DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def anthropic_error(refusal: Refusal) -> Json:
    kind = ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(refusal)}}


class MessagesAnswer(BlockAnswer):
    """A thinking block's signature is only its id: clients expect one, and nothing checks it when it comes back."""

    def __init__(self, call: MessagesCall, collectors: Sequence[OutputCollector], model: str) -> None:
        [self.results] = collectors
        super().__init__(call, self.results, shows_reasoning=call.shows_thinking)
        self.max_tokens = call.max_tokens
        self.head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}

    def write_beginning(self) -> str:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = self._input_usage() | {"output_tokens": 0}
        return named_event("message_start", message=self.head | unfinished | {"usage": usage})

    def write_block_start(self, block: Block) -> str:
        return named_event("content_block_start", index=block.index, content_block=_content_block(block))

    def write_block_text(self, block: Block, text: str) -> str:
        kind, key = DELTAS[block.kind]
        return named_event("content_block_delta", index=block.index, delta={"type": kind, key: text})

    def write_block_end(self, block: Block) -> str:
        written = ""
        if block.kind == "reasoning":
            signature = {"type": "signature_delta", "signature": block.id}
            written = named_event("content_block_delta", index=block.index, delta=signature)
        return written + named_event("content_block_stop", index=block.index)

    def end(self) -> str:
        return named_event("message_delta", delta=self._stop(), usage=self._usage()) + named_event("message_stop")

    def fail(self, refusal: Refusal) -> str:
        return named_event("error", **anthropic_error(refusal))

    def whole(self) -> Json:
        """A call that was cut short is left out. Its `input` would have to be an object, and so look complete."""
        content = [_content_block(block) for block in self.blocks if block.is_complete or block.kind != "call"]
        return self.head | {"content": content} | self._stop() | {"usage": self._usage()}

    def _stop(self) -> Json:
        reason = self._stop_reason()
        return {"stop_reason": reason, "stop_sequence": self.results.stop_string if reason == "stop_sequence" else None}

    def _stop_reason(self) -> str:
        if self.reply.ending == "tool_calls":
            return "tool_use"
        if self.reply.ending == "stop":
            return "end_turn" if self.results.stop_string is None else "stop_sequence"
        if self.results.generated_tokens < self.max_tokens:
            return "model_context_window_exceeded"
        return "max_tokens"

    def _input_usage(self) -> Json:
        """The three counts add up to the prompt's length."""
        cached_tokens = self.results.cached_tokens
        return {
            "input_tokens": len(self.results.request.prompt) - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> Json:
        return self._input_usage() | {
            "output_tokens": self.results.generated_tokens,
            "output_tokens_details": {"thinking_tokens": self.reply.reasoning_tokens},
        }


def _content_block(block: Block) -> Json:
    """A block that is either still empty, or has ended."""
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": block.id if block.pieces else ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = json.loads(block.text or "{}", parse_float=_finite_float)
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.tool_name, "input": arguments}


def _finite_float(text: str) -> float:
    """JSON can spell a number beyond the largest float, but it cannot spell the infinity that Python makes of that."""
    return max(-sys.float_info.max, min(float(text), sys.float_info.max))
