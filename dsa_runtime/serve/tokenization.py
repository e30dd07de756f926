"""The bodies and answers of /tokenize and /detokenize. Each answer has the fields of both vLLM's and SGLang's."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dsa_runtime.engine.input_processor import InputProcessor
from dsa_runtime.serve.chat import chat
from dsa_runtime.serve.fields import UNSUPPORTED, read_fields
from dsa_runtime.serve.refusal import Refusal

MAX_TEXTS = 256  # this limit and the next two are for a whole call
MAX_CHARACTERS = 4_000_000
MAX_TOKENS = 1_048_576

Texts = Annotated[list[str], Field(max_length=MAX_TEXTS, fail_fast=True)]
TokenIds = Annotated[list[int], Field(max_length=MAX_TOKENS, fail_fast=True)]
TokenIdLists = Annotated[list[TokenIds], Field(max_length=MAX_TEXTS, fail_fast=True)]


class _Body(BaseModel):
    model_config = ConfigDict(strict=True)


class TokenizeBody(_Body):
    """With `messages`, the rest of the body is read as a chat completion's."""

    prompt: str | Texts | None = None
    messages: Any = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(_Body):
    tokens: TokenIds | TokenIdLists
    skip_special_tokens: bool = True


Body = TypeVar("Body", bound=_Body)


def tokenize(body: bytes, inputs: InputProcessor, model: str) -> dict[str, Any]:
    """The tokens of a text, of each of several texts, or of the prompt that a chat completion would get."""
    given = _parse(TokenizeBody, body, model)
    tokenizer = inputs.tokenizer
    assert tokenizer is not None
    if (given.prompt is None) == (given.messages is None):
        raise Refusal(400, "Give exactly one of prompt and messages.", "prompt")

    if given.prompt is None:
        token_lists = [list(chat(body, inputs, model).requests[0].prompt)]
    else:
        texts = [given.prompt] if isinstance(given.prompt, str) else given.prompt
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise Refusal(400, f"prompt takes at most {MAX_CHARACTERS:,} characters in all.", "prompt")
        token_lists = [tokenizer.encode(text, given.add_special_tokens) for text in texts]
    _require_few_tokens(token_lists, "prompt")

    columns: dict[str, list[Any]] = {"tokens": token_lists, "count": [len(tokens) for tokens in token_lists]}
    if given.return_token_strs:
        columns["token_strs"] = [list(map(tokenizer.backend.id_to_token, tokens)) for tokens in token_lists]
    answer = {"max_model_len": inputs.max_context, "token_strs": None}
    if isinstance(given.prompt, list):
        return answer | columns
    return answer | {name: column[0] for name, column in columns.items()}


def detokenize(body: bytes, inputs: InputProcessor, model: str) -> dict[str, Any]:
    """The text of a list of tokens, or of each of several. vLLM's `prompt` always keeps the special tokens."""
    given = _parse(DetokenizeBody, body, model)
    assert inputs.tokenizer is not None
    is_batch = bool(given.tokens) and isinstance(given.tokens[0], list)
    token_lists: Any = given.tokens if is_batch else [given.tokens]
    _require_few_tokens(token_lists, "tokens")
    vocab = inputs.shapes.vocab
    if any(not 0 <= token < vocab for tokens in token_lists for token in tokens):
        raise Refusal(400, f"tokens holds an id out of the range 0 to {vocab - 1}.", "tokens")

    decode = inputs.tokenizer.backend.decode_batch
    prompts = decode(token_lists, skip_special_tokens=False)
    texts = decode(token_lists, skip_special_tokens=given.skip_special_tokens)
    if is_batch:
        return {"prompt": prompts, "text": texts}
    return {"prompt": prompts[0], "text": texts[0]}


def _parse(kind: type[Body], body: bytes, model: str) -> Body:
    # What only generation would refuse changes no token here.
    fields = read_fields(body, (*kind.model_fields, *UNSUPPORTED), model)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        mistakes = error.errors(include_input=False)
        field = str(mistakes[0]["loc"][0])
        causes = "; or ".join(dict.fromkeys(mistake["msg"] for mistake in mistakes if mistake["loc"][0] == field))
        raise Refusal(400, f"{field}: {causes}.", field) from error


def _require_few_tokens(token_lists: list[list[int]], field: str) -> None:
    if sum(map(len, token_lists)) > MAX_TOKENS:
        raise Refusal(400, f"{field} may come to at most {MAX_TOKENS:,} tokens in all.", field)
