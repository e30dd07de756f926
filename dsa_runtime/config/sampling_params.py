"""How one request samples and stops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from dsa_runtime.config.schema import Between, Count, check, suggestion
from dsa_runtime.errors import DsaError

MAX_TOP_LOGPROBS = 20
STOP_TOKENS = 16  # the device knows this many; the host catches any others a step late

_RULES: dict[str, Any] = {
    "max_tokens": Count,
    "temperature": Annotated[float, Between(0)],
    "top_p": Annotated[float, Between(0, 1)],
    "top_k": Annotated[int, Between(-1)],
    "min_p": Annotated[float, Between(0, 1)],
    "seed": int | None,
    "stop": tuple[str, ...],
    "stop_token_ids": tuple[Annotated[int, Between(0)], ...],
    "top_logprobs": Annotated[int, Between(0, MAX_TOP_LOGPROBS)],
    "ignore_eos": bool,
    "logprobs": bool,
    "prompt_logprobs": bool,
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Temperature applies first, then top-k, top-p and min-p. docs/interface.md describes each field."""

    max_tokens: int = 128
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    top_logprobs: int = 0
    ignore_eos: bool = False
    logprobs: bool = False
    prompt_logprobs: bool = False

    def __new__(cls, **given: object) -> "SamplingParams":
        for key in given:
            if key not in _RULES:
                raise DsaError(f"{key} is not a sampling setting.{suggestion(key, _RULES)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        values = dict(vars(self))
        if isinstance(self.stop, str):
            values["stop"] = [self.stop]
        for key in ("stop", "stop_token_ids"):
            if values[key] is None:
                values[key] = ()
        for key, rule in _RULES.items():
            object.__setattr__(self, key, check(key, values[key], rule))
        if self.top_p == 0:
            raise DsaError("top_p must be above 0. Use temperature=0 for greedy decoding.")
        if "" in (self.stop or ()):
            raise DsaError("stop holds an empty string, which would match at once. Remove it.")
