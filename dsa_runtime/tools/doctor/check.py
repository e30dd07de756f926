"""A check passes by returning what it saw."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from dsa_runtime.errors import DsaError


class Failed(Exception):
    pass


class NotRun(Exception):
    """It cannot run here, which is never a pass."""


class Check(NamedTuple):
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
