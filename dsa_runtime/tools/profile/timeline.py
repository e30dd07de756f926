"""What ran when, whichever profiler saw it, and the stage that each microsecond belongs to."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any, NamedTuple, Self

STAGES = (
    "prologue",
    "select",
    "attend",
    "recurrence",
    "hyper-connections",
    "dense GEMMs",
    "MoE",
    "draft",
    "accept",
    "transfer",
    "collectives",
    "other",
    "idle",
)
# By the name of a range. The outermost of these decides, so the drafter's own attention counts as drafting.
STAGE_OF_RANGE = {name: name for name in ("prologue", "select", "attend", "draft", "accept", "transfer")} | {
    "gemm": "dense GEMMs",
    "moe": "MoE",
    "mix": "hyper-connections",
    "collective": "collectives",
    "fetch": "collectives",
    "commit": "draft",  # the drafter takes in the accepted tokens
}


class Span(NamedTuple):
    """A kernel or a copy; on a CPU, a call. Times are microseconds."""

    name: str
    ranges: tuple[str, ...]  # that were open when it was recorded, outermost first
    start: float
    end: float
    stream: int = 0
    is_kernel: bool = True


class Range(NamedTuple):
    """A named stretch of the host's time, as `graphs.ranges.stage` marks it."""

    name: str
    start: float
    end: float


def open_at(ranges: Sequence[Range], times: Sequence[float]) -> list[tuple[str, ...]]:
    """The names of the ranges around each time, outermost first."""
    order = sorted(range(len(times)), key=times.__getitem__)
    sorted_times = [times[index] for index in order]
    names: list[list[str]] = [[] for _ in times]
    for name, start, end in sorted(ranges, key=lambda each: (each.start, -each.end)):
        for index in order[bisect_left(sorted_times, start) : bisect_left(sorted_times, end)]:
            names[index].append(name)
    return [tuple(around) for around in names]


@dataclass(frozen=True)
class Timeline:
    """The spans of some steps."""

    spans: list[Span]
    steps: int
    drafts: bool  # whether the engine speculates
    graph_launches: int = 0
    other_launches: int = 0
    streams: int | None = None  # the most in one graph launch, or among the other launches

    @classmethod
    def of_launches(cls, spans: list[Span], graphs: Sequence[int | None], steps: int, drafts: bool) -> Self:
        """A GPU's timeline. The kernels come first in `spans`, and `graphs` names each one's graph launch, if any."""
        streams = defaultdict(set)
        for span, graph in zip(spans, graphs, strict=False):
            streams[graph].add(span.stream)
        return cls(
            spans,
            steps,
            drafts,
            graph_launches=len(streams.keys() - {None}),
            other_launches=graphs.count(None),
            streams=max(map(len, streams.values())),
        )

    def stage(self, span: Span) -> str:
        if "kda" in span.ranges:  # also where it replays the accepted rows
            return "recurrence"
        if "move" in span.ranges:
            return "accept"
        found = next((STAGE_OF_RANGE[name] for name in span.ranges if name in STAGE_OF_RANGE), "other")
        return "other" if found == "draft" and not self.drafts else found

    def intervals(self) -> Iterator[tuple[str, float, float]]:
        """The whole time cut into consecutive intervals, each as (stage, start, end).

        Kernels overlap: on two streams, and because each is launched early and waits for the one before. So a kernel
        is charged from the end of the previous one, and the intervals add up to the whole time.
        """
        by_end = sorted(self.spans, key=lambda span: span.end)
        # For each span, the earliest start among it and those that end later. The device is busy from then on.
        busy_from = list(accumulate((span.start for span in reversed(by_end)), min))[::-1]
        charged_until = busy_from[0]
        for span, start in zip(by_end, busy_from, strict=True):
            if start > charged_until:
                yield "idle", charged_until, start
            yield self.stage(span), max(start, charged_until), span.end
            charged_until = span.end

    def stages(self) -> dict[str, dict[str, float]]:
        """Each stage's microseconds and kernels, in an average step."""
        times = dict.fromkeys(STAGES, 0.0)
        for stage, start, end in self.intervals():
            times[stage] += end - start
        kernels = Counter(self.stage(span) for span in self.spans if span.is_kernel)
        return {name: {"us": time / self.steps, "kernels": kernels[name] / self.steps} for name, time in times.items()}

    def trace_events(self) -> list[dict[str, Any]]:
        """The timeline in the Chrome format that Perfetto reads: a track of stages, and one for each stream."""
        origin = min(span.start for span in self.spans)

        def event(name: str, track: int, start: float, end: float, **args: object) -> dict[str, Any]:
            return {
                "name": name,
                "ph": "X",
                "pid": 0,
                "tid": track,
                "ts": start - origin,
                "dur": end - start,
                "args": args,
            }

        events = []
        for stage, group in groupby(self.intervals(), key=itemgetter(0)):
            run = list(group)
            events.append(event(stage, 0, run[0][1], run[-1][2]))
        track_names = {0: "stages"}
        track_ends: dict[int, float] = {}
        for span in sorted(self.spans, key=lambda span: span.end):
            track = 1 + span.stream
            start = max(span.start, track_ends.get(track, span.start))  # Perfetto drops what overlaps on one track
            events.append(event(span.name, track, start, span.end, stage=self.stage(span), ranges=span.ranges))
            track_ends[track] = span.end
            track_names[track] = "calls" if self.streams is None else f"stream {span.stream}"
        headers = [
            {"name": "thread_name", "ph": "M", "pid": 0, "tid": track, "args": {"name": name}}
            for track, name in track_names.items()
        ]
        return [*headers, *events]
