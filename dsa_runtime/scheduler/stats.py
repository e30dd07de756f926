"""What an engine has done so far."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass
class SchedulerStats:
    """Totals, which outlive the scheduler when a failed step replaces it."""

    max_drafts: int  # that a round can accept for one request
    prefill_tokens: int = 0
    first_tokens: int = 0
    decode_steps: int = 0
    graph_launches: int = 0  # of rounds
    preemptions: int = 0
    rounds_by_tokens: Counter[int] = field(default_factory=Counter)  # single requests' rounds, by what they yielded

    def report(self) -> dict[str, Any]:
        """Any thread may ask, while another is counting."""
        by_tokens = dict(self.rounds_by_tokens)
        rounds = sum(by_tokens.values())
        decoded_tokens = sum(tokens * count for tokens, count in by_tokens.items())

        def acceptance(position: int) -> float | None:
            accepted = sum(count for tokens, count in by_tokens.items() if tokens > position)
            return accepted / rounds if rounds else None

        return {
            "preemptions": self.preemptions,
            "prefill_tokens": self.prefill_tokens,
            "generated_tokens": self.first_tokens + decoded_tokens,
            "decode_steps": self.decode_steps,
            "tokens_per_round": decoded_tokens / rounds if rounds else None,
            "acceptance_by_position": [acceptance(position) for position in range(1, self.max_drafts + 1)],
            "launches_per_round": self.graph_launches / self.decode_steps if self.graph_launches else None,
        }
