"""The exception that becomes an error answer."""

from typing import Any

OPENAI_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class Refusal(Exception):
    """An error answer: its HTTP status, and the `param` and `code` of OpenAI's error object."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code


def openai_error(refusal: Refusal) -> dict[str, Any]:
    kind = OPENAI_ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"error": {"message": str(refusal), "type": kind, "param": refusal.param, "code": refusal.code}}
