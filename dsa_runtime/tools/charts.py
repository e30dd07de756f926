"""Charts as SVG text."""

import io
from collections.abc import Callable, Sequence
from typing import Any


def _draw(labels: Sequence[str], axis: str, plot: Callable[[Any], object]) -> str:
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.fonttype": "none", "font.size": 9, "text.parse_math": False}):
        figure, text = Figure(figsize=(8, 0.9 + 0.26 * len(labels)), layout="constrained"), io.StringIO()
        plot(axes := figure.subplots())
        axes.set_yticks(range(len(labels)), labels)
        axes.set(xlabel=axis, ylim=(len(labels) - 0.4, -0.6))
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def bars(labels: Sequence[str], values: Sequence[float], axis: str) -> str:
    def plot(axes: Any) -> None:
        axes.bar_label(axes.barh(range(len(labels)), values), fmt="{:,.1f}", padding=3)
        axes.margins(x=0.1)

    return _draw(labels, axis, plot)


def intervals(
    labels: Sequence[str], ranges: Sequence[tuple[float, float, float]], marked: Sequence[bool], axis: str
) -> str:
    """Each range is (low, estimate, high). Those that are not `marked` are grey."""

    def plot(axes: Any) -> None:
        axes.axvline(0, color="black", linewidth=0.6)
        for place, ((low, middle, high), mark) in enumerate(zip(ranges, marked, strict=True)):
            axes.plot([low, middle, high], [place] * 3, "o-", markevery=[1], color="tab:blue" if mark else "darkgrey")

    return _draw(labels, axis, plot)
