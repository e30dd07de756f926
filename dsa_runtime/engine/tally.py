"""What an engine has done so far."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from dsa_runtime.engine.scheduler import Plan


@dataclass
class Tally:
    depth: int
    prefill_tokens: int = 0
    first_tokens: int = 0
    decode_steps: int = 0
    graph_launches: int = 0
    yields: Counter[int] = field(default_factory=Counter)  # the rounds of single requests, by the tokens that they gave

    def count_launch(self, plan: Plan, graph_launches: int) -> None:
        self.prefill_tokens += sum(span.end - span.start for span in plan.prefill)
        self.decode_steps += bool(plan.decode)
        self.graph_launches = graph_launches

    def report(self) -> dict[str, Any]:
        yields = Counter(dict(self.yields))  # another thread may be counting
        rounds, tokens = yields.total(), sum(size * count for size, count in yields.items())
        accepted = [sum(count for size, count in yields.items() if size > at) for at in range(1, self.depth + 1)]
        return {
            "prefill_tokens": self.prefill_tokens,
            "generated_tokens": self.first_tokens + tokens,
            "decode_steps": self.decode_steps,
            "tokens_per_round": tokens / rounds if rounds else None,
            "acceptance_by_position": [count / rounds if rounds else None for count in accepted],
            "launches_per_round": self.graph_launches / self.decode_steps if self.graph_launches else None,
        }
