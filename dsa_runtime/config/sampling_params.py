"""How one request samples and stops."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from dsa_runtime.config.schema import Between, Count, check, suggestion
from dsa_runtime.errors import DsaError

MAX_TOP_LOGPROBS = 20
STOP_TOKENS = 16  # the device knows this many; the host catches any others a step late
MAX_BIASED_TOKENS = 1024
GRAMMAR_FIELDS = ("json_schema", "regex", "grammar")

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
    "logit_bias": dict | None,
    "repetition_penalty": Annotated[float, Between(0.01, 100)],
    "frequency_penalty": Annotated[float, Between(-2, 2)],
    "presence_penalty": Annotated[float, Between(-2, 2)],
    "min_tokens": Annotated[int, Between(0)],
    "json_schema": dict | None,
    "regex": str | None,
    "grammar": str | None,
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Biases and penalties apply first, then temperature, top-k, top-p and min-p. docs/interface.md has each field."""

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
    logit_bias: Mapping[int, float] | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_tokens: int = 0
    json_schema: Mapping[str, Any] | str | None = None  # JSON text is kept as the mapping that it spells
    regex: str | None = None
    grammar: str | None = None

    def __new__(cls, **given: object) -> "SamplingParams":
        for key in given:
            if key not in _RULES:
                raise DsaError(f"{key} is not a sampling setting.{suggestion(key, _RULES)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        values = dict(vars(self))
        if isinstance(self.stop, str):
            values["stop"] = [self.stop]
        if isinstance(self.json_schema, str):
            values["json_schema"] = _parsed_schema(self.json_schema)
        for key in ("stop", "stop_token_ids"):
            if values[key] is None:
                values[key] = ()
        for key, rule in _RULES.items():
            object.__setattr__(self, key, check(key, values[key], rule))
        if self.top_p == 0:
            raise DsaError("top_p must be above 0. Use temperature=0 for greedy decoding.")
        if "" in (self.stop or ()):
            raise DsaError("stop holds an empty string, which would match at once. Remove it.")
        if self.min_tokens > self.max_tokens:
            raise DsaError(f"min_tokens={self.min_tokens} exceeds max_tokens={self.max_tokens}. Raise max_tokens.")
        grammars = [key for key in GRAMMAR_FIELDS if values[key] is not None]
        if len(grammars) > 1:
            raise DsaError(f"{' and '.join(grammars)} cannot be used together. Give one of them.")
        object.__setattr__(self, "logit_bias", _checked_bias(self.logit_bias))

    @property
    def has_grammar(self) -> bool:
        return any(getattr(self, key) is not None for key in GRAMMAR_FIELDS)

    @property
    def processes_logits(self) -> bool:
        """Whether tokens are sampled from anything but the model's own logits."""
        is_penalized = self.repetition_penalty != 1 or self.frequency_penalty != 0 or self.presence_penalty != 0
        return is_penalized or self.logit_bias is not None or self.min_tokens > 0 or self.has_grammar


def _parsed_schema(text: str) -> dict[str, Any]:
    try:
        return check("json_schema", json.loads(text), dict)
    except (ValueError, RecursionError) as error:
        raise DsaError(f"json_schema is not valid JSON: {error}.") from error


def _checked_bias(given: Mapping[Any, Any] | None) -> dict[int, float] | None:
    if not given:
        return None
    if len(given) > MAX_BIASED_TOKENS:
        raise DsaError(f"logit_bias has {len(given):,} tokens, and may have at most {MAX_BIASED_TOKENS:,}.")
    biases = {}
    for key, bias in given.items():
        if isinstance(key, str) and re.fullmatch(r"[0-9]{1,10}", key):  # JSON's keys are all text
            key = int(key)
        token = check("Each key of logit_bias", key, Annotated[int, Between(0)])
        biases[token] = check(f"logit_bias[{token}]", bias, Annotated[float, Between(-100, 100)])
    return biases
