"""The one exception that a user's mistake raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class DsaError(Exception):
    """Bad input, a bad setting or a bad checkpoint. The message gives the cause, then the remedy."""


class TooLong(DsaError):
    """A request exceeds the model's context or the cache."""


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Say which of several inputs a DsaError is about."""
    try:
        yield
    except DsaError as error:
        raise type(error)(f"{place}: {error}") from error
