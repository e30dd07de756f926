"""What an engine has done so far."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.scheduler.scheduler import Plan


@dataclass
class Tally:
    window: SpeculativeConfig
    prefill_tokens: int = 0
    first_tokens: int = 0
    decode_steps: int = 0
    graph_launches: int = 0
    yields: Counter[int] = field(default_factory=Counter)  # the rounds of single requests, by the tokens that they gave
    # DSpark's: those rounds by their rows, and the sum of its chances for each position that got a row.
    windows: Counter[int] = field(default_factory=Counter)
    predicted: NDArray[np.float64] = field(init=False)

    def __post_init__(self) -> None:
        self.predicted = np.zeros(self.window.depth)

    def count_windows(self, survival: NDArray[np.float32], windows: NDArray[np.int32]) -> None:
        self.windows.update(windows.tolist())
        self.predicted += (survival * (np.arange(1, self.window.rows) < windows[:, None])).sum(0)

    def count_launch(self, plan: Plan, graph_launches: int) -> None:
        self.prefill_tokens += sum(span.end - span.start for span in plan.prefill)
        self.decode_steps += bool(plan.decode)
        self.graph_launches = graph_launches

    def report(self) -> dict[str, Any]:
        yields = Counter(dict(self.yields))  # another thread may be counting
        rounds, tokens = yields.total(), sum(size * count for size, count in yields.items())
        accepted = [sum(count for size, count in yields.items() if size > at) for at in range(1, self.window.depth + 1)]
        return {
            "prefill_tokens": self.prefill_tokens,
            "generated_tokens": self.first_tokens + tokens,
            "decode_steps": self.decode_steps,
            "tokens_per_round": tokens / rounds if rounds else None,
            "acceptance_by_position": [count / rounds if rounds else None for count in accepted],
            "launches_per_round": self.graph_launches / self.decode_steps if self.graph_launches else None,
            "windows": self._windows(rounds) if self.window.block else None,
        }

    def _windows(self, rounds: int) -> dict[str, Any]:
        sizes = {rows: self.windows[rows] for rows in range(1, self.window.rows + 1)}
        return {
            "rounds_by_rows": list(sizes.values()),
            "predicted_by_position": [total / rounds if rounds else None for total in self.predicted.tolist()],
            "rows_saved": sum((self.window.block + 1 - rows) * count for rows, count in sizes.items()),
        }
