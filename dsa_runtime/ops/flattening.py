"""Converts between an op's named parts and the flat arguments of its `torch.library` schema."""

from collections.abc import Callable
from inspect import Parameter, signature
from typing import Any, get_type_hints

import torch


def _is_part(annotation: object) -> bool:
    """Whether a parameter's type is a NamedTuple."""
    return isinstance(annotation, type) and hasattr(annotation, "_fields")


class Flattening:
    """The layout of a function's arguments once each NamedTuple among them is replaced by its fields."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._signature = signature(function)
        self.flat_parameters: list[Parameter] = []
        # For each parameter: its NamedTuple and its fields' places in the flat list, or None and its own place.
        self._places: list[tuple[Any, slice | int]] = []
        for parameter in self._signature.parameters.values():
            start = len(self.flat_parameters)
            if _is_part(parameter.annotation):
                for name, annotation in get_type_hints(parameter.annotation).items():
                    self.flat_parameters.append(parameter.replace(name=name, annotation=annotation))
                self._places.append((parameter.annotation, slice(start, len(self.flat_parameters))))
            else:
                self.flat_parameters.append(parameter)
                self._places.append((None, start))
        self.has_parts = any(part is not None for part, _ in self._places)

    def schema(self, mutates: tuple[str, ...]) -> str:
        """The flat `torch.library` schema. A name that occurs twice raises a ValueError."""

        def prototype() -> None: ...

        prototype.__signature__ = self._signature.replace(parameters=self.flat_parameters)  # type: ignore[attr-defined]
        return torch.library.infer_schema(prototype, mutates_args=mutates)

    def taking_flat(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt a function that takes the parts to the dispatcher, which passes their fields."""
        if not self.has_parts:
            return function
        places = self._places
        build = tuple.__new__  # several times faster than a NamedTuple's own constructor

        def call(*flat: Any) -> object:
            return function(*[flat[place] if part is None else build(part, flat[place]) for part, place in places])

        return call

    def taking_parts(self, overload: Callable[..., Any]) -> Callable[..., Any]:
        """Adapt a registered overload to callers that pass the parts, by position. torch.compile traces through it."""
        if not self.has_parts:
            return overload
        are_parts = tuple(part is not None for part, _ in self._places)

        def call(*arguments: Any) -> object:
            flat = []
            for argument, is_part in zip(arguments, are_parts, strict=True):
                if is_part:
                    flat.extend(argument)
                else:
                    flat.append(argument)
            return overload(*flat)

        return call
