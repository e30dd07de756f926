"""What ran when, whichever profiler saw it, and the stage that each microsecond belongs to."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
    name: str
    start: float
    end: float


def open_at(ranges: Sequence[Range], times: Sequence[float]) -> list[tuple[str, ...]]:
    """The names of the ranges around each time, outermost first."""
    order = sorted(range(len(times)), key=times.__getitem__)
    ordered, names = [times[index] for index in order], [list[str]() for _ in times]
    for name, start, end in sorted(ranges, key=lambda r: (r.start, -r.end)):
        for index in order[bisect_left(ordered, start) : bisect_left(ordered, end)]:
            names[index].append(name)
    return [tuple(found) for found in names]


@dataclass(frozen=True)
class Timeline:
    spans: list[Span]
    steps: int
    drafts: bool
    graph_launches: int = 0
    other_launches: int = 0
    streams: int | None = None  # the most in one graph launch, or among the other launches

    @classmethod
    def of_launches(cls, spans: list[Span], graphs: Sequence[int | None], steps: int, drafts: bool) -> Self:
        """The first spans are the kernels, and `graphs` has the graph launch of each, if it had one."""
        streams = defaultdict(set)
        for span, graph in zip(spans, graphs, strict=False):
            streams[graph].add(span.stream)
        return cls(
            spans, steps, drafts, len(streams.keys() - {None}), graphs.count(None), max(map(len, streams.values()))
        )

    def stage(self, span: Span) -> str:
        if "kda" in span.ranges:  # also where it replays the accepted rows
            return "recurrence"
        if "move" in span.ranges:
            return "accept"
        found = next((STAGE_OF_RANGE[name] for name in span.ranges if name in STAGE_OF_RANGE), "other")
        return "other" if found == "draft" and not self.drafts else found

    def shares(self) -> Iterator[tuple[str, float, float]]:
        """Stages with their starts and ends, one after another.

        Kernels overlap: on two streams, and because each is launched early and waits for the one before. So a kernel
        is charged from the end of the previous one, and the shares add up to the whole time.
        """
        reached = min(span.start for span in self.spans)
        ordered = sorted(self.spans, key=lambda span: span.end)
        earliest = [span.start for span in ordered]  # of the spans that are still to end
        for index in reversed(range(len(ordered) - 1)):
            earliest[index] = min(earliest[index : index + 2])
        for span, start in zip(ordered, earliest, strict=True):
            if start > reached:
                yield "idle", reached, start
            yield self.stage(span), max(start, reached), span.end
            reached = span.end

    def stages(self) -> dict[str, dict[str, float]]:
        """For one step."""
        times = dict.fromkeys(STAGES, 0.0)
        for stage, start, end in self.shares():
            times[stage] += end - start
        kernels = Counter(self.stage(span) for span in self.spans if span.is_kernel)
        return {name: {"us": time / self.steps, "kernels": kernels[name] / self.steps} for name, time in times.items()}

    def trace_events(self) -> list[dict[str, Any]]:
        """In the Chrome format that Perfetto reads: a track of stages, and one for each stream."""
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

        merged: list[tuple[str, float, float]] = []
        for stage, start, end in self.shares():
            merged.append((stage, merged.pop()[1] if merged and merged[-1][0] == stage else start, end))
        events = [event(stage, 0, start, end) for stage, start, end in merged]
        tracks, reached = {0: "stages"}, dict[int, float]()
        for span in sorted(self.spans, key=lambda span: span.end):  # Perfetto drops what overlaps on one track
            track = 1 + span.stream
            start, reached[track] = max(span.start, reached.get(track, span.start)), span.end
            events.append(event(span.name, track, start, span.end, stage=self.stage(span), ranges=span.ranges))
            tracks[track] = "calls" if self.streams is None else f"stream {span.stream}"
        names = ({"name": "thread_name", "ph": "M", "pid": 0, "tid": n, "args": {"name": t}} for n, t in tracks.items())
        return [*names, *events]
