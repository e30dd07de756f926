"""Charts as SVG text."""

import io
from collections.abc import Callable, Sequence
from typing import Any


def _draw(labels: Sequence[str], axis: str, plot: Callable[[Any], object]) -> str:
    """A chart with a line for each label, which `plot` fills in on the axes that it is given."""
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.fonttype": "none", "font.size": 9, "text.parse_math": False}):
        figure = Figure(figsize=(8, 0.9 + 0.26 * len(labels)), layout="constrained")
        axes = figure.subplots()
        plot(axes)
        axes.set_yticks(range(len(labels)), labels)
        axes.set(xlabel=axis, ylim=(len(labels) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
        file = io.StringIO()
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    svg = file.getvalue()
    return svg[svg.index("<svg") :]  # without the XML header, so that it can stand inside a page


def bars(labels: Sequence[str], values: Sequence[float], axis: str) -> str:
    """A horizontal bar for each value."""

    def plot(axes: Any) -> None:
        axes.bar_label(axes.barh(range(len(labels)), values), fmt="{:,.1f}", padding=3)
        axes.margins(x=0.1)

    return _draw(labels, axis, plot)


def intervals(
    labels: Sequence[str], ranges: Sequence[tuple[float, float, float]], marked: Sequence[bool], axis: str
) -> str:
    """A line for each (low, estimate, high), with a dot at the estimate. Those that are not `marked` are grey."""

    def plot(axes: Any) -> None:
        axes.axvline(0, color="black", linewidth=0.6)
        for place, ((low, middle, high), mark) in enumerate(zip(ranges, marked, strict=True)):
            axes.plot([low, middle, high], [place] * 3, "o-", markevery=[1], color="tab:blue" if mark else "darkgrey")

    return _draw(labels, axis, plot)
