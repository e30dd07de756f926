"""Finds an engine's functions, checks them against what the plugin was written for, and replaces them."""

import inspect
import pkgutil
from collections import namedtuple
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Any

from dsa_runtime.errors import DsaError

Arguments = Any  # of a call, as attributes that are named like the target's parameters
# Returns the call's result, or None to leave the call to the engine.
Replacement = Callable[[Arguments], Any]


@dataclass(frozen=True)
class Target:
    """A function or method of the engine, and the parameters that it is expected to have.

    They become the fields of a named tuple. So none may begin with an underscore, or gather further arguments.
    """

    owner: str  # "module", or "module:Class"
    name: str
    parameters: str  # their names, separated by spaces

    def __str__(self) -> str:
        return f"{self.owner.replace(':', '.')}.{self.name}"

    def current(self) -> Callable[..., Any]:
        """What the engine would call now."""
        return getattr(pkgutil.resolve_name(self.owner), self.name)

    def replace(self, function: Callable[..., Any]) -> None:
        setattr(pkgutil.resolve_name(self.owner), self.name, function)


def check_release(engine: str, version: str, known: Iterable[str]) -> str:
    """Return a version without its local part, or refuse it. Private code changes its meaning between releases."""
    release = version.partition("+")[0]
    if release not in known:
        raise DsaError(f"the plugin supports {engine} {' and '.join(known)}, but this is {version}.")
    return release


def check_signatures(targets: Iterable[Target]) -> None:
    """Refuse an engine in which a target is missing, or has other parameters."""
    for target in targets:
        try:
            function = target.current()
        except (ImportError, AttributeError) as error:
            raise DsaError(f"{target} cannot be found: {error}.") from error
        found = list(inspect.signature(function).parameters)
        expected = target.parameters.split()
        if found != expected:
            raise DsaError(f"{target} takes ({', '.join(found)}), but the plugin expects ({', '.join(expected)}).")


class Hook:
    """Offers each call of a target to a replacement first."""

    def __init__(self, target: Target, replacement: Replacement) -> None:
        self.target = target
        self.has_replaced = False  # whether the replacement has taken any call
        self._replacement = replacement

    def apply(self) -> None:
        self.target.replace(self.around(self.target.current()))

    def around(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """A function that calls `original` for whatever the replacement leaves."""
        parameters = inspect.signature(original).parameters
        defaults = [parameter.default for parameter in parameters.values()]
        # A short prefill waits for the host, and a named tuple binds arguments far faster than `Signature.bind`.
        named = namedtuple("named", parameters, defaults=defaults)  # type: ignore[misc]

        @wraps(original)
        def hooked(*arguments: Any, **keywords: Any) -> Any:
            result = self._replacement(named(*arguments, **keywords))
            if result is None:
                return original(*arguments, **keywords)
            self.has_replaced = True
            return result

        return hooked
