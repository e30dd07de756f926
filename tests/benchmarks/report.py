"""The tables and the chart. `medians` has microseconds by cell, then by arm."""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain

from tests.benchmarks.timing import ceilings
from tests.releases import releases

ENGINES_TITLE = "Milliseconds of rank 0 of 8 alone, with collectives skipped and random weights"
LEAST_SPEED_UP = 1 / 1.02  # the plugin may make no cell more than 2% slower
SPEED_UP_TICKS = 0.125, 0.25, 0.5, 1, 2, 4, 8, 16


@dataclass(frozen=True)
class Cell:
    stage: str
    name: str
    target: float | None = field(default=None, compare=False)  # of the ratio
    floor: float | None = field(default=None, compare=False)  # microseconds


def ratio(arms):
    """Our speed over the fastest peer's."""
    peers = [arms[name] for name in releases() if name in arms]
    return min(peers) / arms["ours"] if peers and "ours" in arms else None


def number(value, digits=1):
    return "" if value is None else f"{value:,.{digits}f}"


def kernel_tables(medians):
    rows, most = [], ceilings()
    for cell, arms in medians.items():
        found, controls = ratio(arms), (arm for arm in arms if arm not in ("ours", *releases()))
        missed = ", missed" if found and cell.target and found < cell.target else ""
        row = {"Stage": cell.stage, "Cell": cell.name, "Ours": number(arms.get("ours"))}
        row |= {name: number(arms.get(name)) for name in releases()}
        row |= {"Ratio": number(found, 2), "Target": number(cell.target) + missed, "Floor": number(cell.floor)}
        rows.append(row | {"Our control": ", ".join(f"{arm} {number(arms[arm])}" for arm in controls)})
    card = {"Copy, TB/s": number(most.bytes / 1e12, 2), "FP8, TFLOP/s": number(most.fp8 / 1e12, 0)}
    return {"Microseconds": rows, "The card's ceilings": [card | {"BF16, TFLOP/s": number(most.bf16 / 1e12, 0)}]}


def speed_up(by_engine, engine="ours"):
    return by_engine["SGLang"] / by_engine[engine] if {"SGLang", engine} <= by_engine.keys() else None


def plugin_columns(cell, by_engine):
    """SGLang with our plugin must gain 8% for one request at 32K, and lose at most 2% in any cell but start-up."""
    found = speed_up(by_engine, "plugin")
    target = 1.08 if cell.startswith("Round, 1 at 32K") else LEAST_SPEED_UP
    missed = ", missed" if found and found < target and not cell.startswith("Start-up") else ""
    time = milliseconds(by_engine.get("plugin"))
    return {"SGLang with the plugin": time, "The plugin's speed-up": number(found, 2) + missed}


def milliseconds(seconds):
    if seconds is None:
        return ""
    return number(1e3 * seconds, digits=2 if seconds < 0.01 else 1)


def engine_rows(seconds):
    """`seconds` are by cell, then by engine."""
    has_plugin = any("plugin" in by_engine for by_engine in seconds.values())
    rows = []
    for cell, by_engine in seconds.items():
        times = {"SGLang": milliseconds(by_engine.get("SGLang")), "Ours": milliseconds(by_engine.get("ours"))}
        rows.append({"Cell": cell, **times, "Speed-up": number(speed_up(by_engine), 2)})
        if has_plugin:
            rows[-1] |= plugin_columns(cell, by_engine)
    return rows


def engine_chart(seconds, device, path):
    """A bar for each cell and drafter. Gains point to the right, and losses to the left."""
    speed_ups = defaultdict(dict)  # by drafter, then by cell
    for name, by_engine in seconds.items():
        cell, drafter = name.rsplit(", ", 1)
        if found := speed_up(by_engine):
            speed_ups[drafter][cell] = found
    cells = list(dict.fromkeys(chain.from_iterable(speed_ups.values())))

    axes = new_axes(height=1.2 + 0.32 * len(cells))
    thickness = 0.8 / len(speed_ups)
    for index, (drafter, by_cell) in enumerate(speed_ups.items()):
        places = [cells.index(cell) - 0.4 + (index + 0.5) * thickness for cell in by_cell]
        bars = axes.barh(places, [found - 1 for found in by_cell.values()], thickness, left=1, label=drafter)
        axes.bar_label(bars, [f"{found:.2f}" for found in by_cell.values()], padding=3, fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks(SPEED_UP_TICKS, [f"{tick:g}" for tick in SPEED_UP_TICKS])
    axes.minorticks_off()
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_yticks(range(len(cells)), cells, fontsize=9)
    axes.set(xlabel=f"Our speed over SGLang's, on an {device}", ylim=(len(cells) - 0.4, -0.6))
    axes.set_xlim(SPEED_UP_TICKS[0], 1.25 * SPEED_UP_TICKS[-1])
    axes.legend(loc="upper right")
    save(axes, path)


def markdown(title, rows):
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def new_axes(height):
    from matplotlib.figure import Figure

    return Figure(figsize=(9, height), layout="constrained").subplots()


def save(axes, path):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def chart(medians, device, path):
    cells = {cell: ratio(arms) for cell, arms in medians.items() if cell.target and ratio(arms)}
    places = range(len(cells))
    axes = new_axes(height=1.2 + 0.22 * len(cells))
    colors = ["tab:blue" if found >= cell.target else "tab:orange" for cell, found in cells.items()]
    axes.bar_label(axes.barh(places, list(cells.values()), color=colors), fmt="%.2f", padding=3, fontsize=8)
    axes.scatter([cell.target for cell in cells], places, marker="|", color="black", label="target", zorder=3)
    axes.axvline(1, color="grey", linewidth=0.5)
    axes.set_yticks(places, [f"{cell.stage}: {cell.name}" for cell in cells], fontsize=8)
    axes.set(xlabel=f"Our speed over the faster peer's, on an {device}", ylim=(len(cells), -1))
    axes.legend(loc="lower right")
    save(axes, path)
