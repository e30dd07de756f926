"""Checked access to a config.json. No default stands in for a size: only switches that older configs lack have one."""

from collections.abc import Mapping
from typing import Annotated, Any

from dsa_runtime.config.schema import Between, Count, check
from dsa_runtime.errors import DsaError

Natural = Annotated[int, Between(0)]
Positive = Annotated[float, Between(1e-30)]
REQUIRED: Any = object()


class ConfigReader:
    """One level of a config.json, where null means absent. `prefix` is its place in the file, for error messages."""

    def __init__(self, values: Mapping[str, Any], prefix: str = "") -> None:
        self.values = values
        self.prefix = prefix

    def get(self, key: str, kind: Any = Count, default: Any = REQUIRED) -> Any:
        """The key's value, which must be of this kind."""
        if self.values.get(key) is not None:
            return check(f"config.json: {self.prefix}{key}", self.values[key], kind)
        if default is REQUIRED:
            raise self.lacks(key)
        return default

    def lacks(self, key: str) -> DsaError:
        return DsaError(f"config.json lacks {self.prefix}{key}. Restore the file that came with the weights.")

    def section(self, key: str) -> "ConfigReader":
        """A nested object, which is empty if it is absent."""
        return ConfigReader(self.get(key, dict, {}), f"{self.prefix}{key}.")

    def per_layer(self, key: str, layers: int, meanings: Mapping[str, bool]) -> tuple[bool, ...] | None:
        """A list of layer kinds, each replaced by its meaning. None if the key is absent."""
        kinds = self.values.get(key)
        if kinds is None:
            return None
        known = isinstance(kinds, list | str) and all(isinstance(kind, str) and kind in meanings for kind in kinds)
        if not known or len(kinds) < layers:
            choices = ", ".join(meanings)
            raise DsaError(f"config.json: {key} must give one of {choices} for each of the {layers} layers.")
        return tuple(meanings[kind] for kind in kinds[:layers])


def require_consistent(holds: bool, rule: str) -> None:
    if not holds:
        raise DsaError(f"config.json is inconsistent: {rule}.")


def token_ids(name: str, value: object) -> tuple[int, ...]:
    """An `eos_token_id`, which is absent, one id or a list."""
    if value is None:
        return ()
    return check(name, value if isinstance(value, list) else [value], tuple[Natural, ...])
