"""What a prefill server and a decode server tell each other: through the router, and directly."""

import hashlib
from typing import Annotated

import msgspec

from dsa_runtime.cache.radix import token_array
from dsa_runtime.scheduler.messages import EngineCoreRequest
from dsa_runtime.serve.calls import MAX_CHOICES
from dsa_runtime.serve.refusal import Refusal

VERSION = 1
FIELD = "kv_transfer_params"
IDENTITY_ROUTE = "/kv_transfer/identity"
CLAIM_ROUTE = "/kv_transfer/claim"
RELEASE_ROUTE = "/kv_transfer/release"

Name = Annotated[str, msgspec.Meta(max_length=128)]


class TransferParams(msgspec.Struct):
    """A call's or a reply's `kv_transfer_params`. It holds no address, and any other field in it is ignored."""

    do_remote_decode: bool = False  # the router asks a prefill server to keep the prompts' pages
    do_remote_prefill: bool = False  # that server has done so, and has filled in the rest
    version: int | None = None
    remote_engine_id: Name | None = None
    handles: Annotated[list[Name | None], msgspec.Meta(max_length=MAX_CHOICES)] = []  # one for each prompt


class Identity(msgspec.Struct):
    """A prefill server's answer at IDENTITY_ROUTE. Its id is new with each start."""

    engine_id: str


class Handle(msgspec.Struct):
    """The body of a call to CLAIM_ROUTE or RELEASE_ROUTE."""

    handle: Name


class Offer(msgspec.Struct):
    """A prefill server's answer at CLAIM_ROUTE: what it holds for a handle, and how NIXL can read that."""

    fingerprint: dict[str, str]
    prompt_digest: str
    length: int  # the prompt's first tokens that the records hold
    addresses: dict[str, dict[int, int]]  # of each record, by its component and its number
    nixl_metadata: bytes


def prompt_digest(request: EngineCoreRequest) -> str:
    digest = hashlib.sha256(ascii(request.namespace).encode() + b"\0")
    digest.update(token_array(request.prompt))
    return digest.hexdigest()


def read_params(given: object) -> TransferParams:
    try:
        return msgspec.convert({} if given is None else given, TransferParams)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Refusal(400, f"{FIELD} is not valid: {error}.", FIELD) from error


def read_handle(body: bytes, *_: object) -> str:
    try:
        return msgspec.json.decode(body, type=Handle).handle
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Refusal(400, f"The body must be a JSON object with a handle: {error}.") from error
