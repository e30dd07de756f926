"""The exception that becomes an error answer."""


class Refusal(Exception):
    """An error answer: its HTTP status, and the `param` and `code` of OpenAI's error object."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
