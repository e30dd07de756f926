"""The host's side of a drafter: how many rows each round verifies."""

from collections.abc import Callable, Sequence
from typing import Any

from dsa_runtime.config.speculative import SpeculativeConfig
from dsa_runtime.scheduler.output import SchedulerOutput, StepOutput

RoundTimer = Callable[[int, int, int], float]  # the seconds of a made-up round, from its requests, context and width


class WindowPolicy:
    """Chooses a round's *width*: its rows for each request on average. This one verifies all drafts."""

    def __init__(self, speculative: SpeculativeConfig, request_buckets: Sequence[int], sizes: Sequence[int]) -> None:
        """The round has a graph for each of `request_buckets`, `sizes` and `speculative.widths`."""
        self.speculative = speculative

    def calibrate(self, time_round: RoundTimer | None) -> dict[str, str]:
        """Learn what rounds cost, if they can be timed before requests come. Returns lines for the start-up report."""
        return {}

    def choose_width(self, requests: int, max_seq_len: int) -> int:
        """The width of the next round. 0 stands for all drafts."""
        return 0

    def observe(self, step: SchedulerOutput, output: StepOutput, unfinished: Sequence[bool]) -> None:
        """Learn from a step that has ended. Of its round's requests, the `unfinished` ones still took its tokens."""

    def report(self) -> dict[str, Any] | None:
        """What `Engine.stats` gives as `windows`."""
        return None
