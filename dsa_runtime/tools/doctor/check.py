"""One check of `doctor`: a function that passes by returning what it saw, or raises `Failed` or `NotRun`."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from dsa_runtime.errors import DsaError


class Failed(Exception):
    """The check found a fault, which the message names."""


class NotRun(Exception):
    """The check cannot run here, which never counts as a pass."""


class Check(NamedTuple):
    """A check's outcome."""

    name: str
    status: Literal["pass", "fail", "not run"]
    detail: str


def run_check(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, "pass", check())
    except NotRun as reason:
        return Check(name, "not run", str(reason))
    except (Failed, DsaError) as reason:
        return Check(name, "fail", str(reason))
    except Exception as error:  # such as a kernel that cannot be compiled or launched, which is what doctor is for
        return Check(name, "fail", f"{type(error).__name__}: {error}")
