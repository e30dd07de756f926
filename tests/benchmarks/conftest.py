"""Times graph replays on the GPU's clock, and tabulates the arms of each cell side by side."""

from collections import defaultdict
from pathlib import Path

import pytest
import torch
import triton
from cpuinfo import get_cpu_info

ROUNDS = 15
medians = defaultdict(dict)  # by cell, then by arm, in microseconds
tables = defaultdict(list)


class DeviceClock:
    """A timer for pytest-benchmark that moves only by what CUDA events measured."""

    __name__ = "cuda_events"
    now = 0.0

    def __call__(self):
        return self.now


CLOCK = DeviceClock()


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="also write the results to this Markdown file")


def pytest_collection_modifyitems(items):
    for item in items:
        if "timed" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=CLOCK))


def capture(work):
    work()  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def replay_seconds(graph):
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # the timed launch queues behind this one, so the host's delay is not counted
    before.record()
    graph.replay()
    after.record()
    torch.cuda.synchronize()
    return before.elapsed_time(after) / 1e3


@pytest.fixture
def timed(benchmark):
    """timed(cell, arm, works, repeats) times the fastest of `works`, each of which does the job `repeats` times."""

    def measure(cell, arm, works, repeats=1):
        graph = min(map(capture, works), key=lambda graph: min(replay_seconds(graph) for _ in range(3)))

        def replay():
            CLOCK.now += replay_seconds(graph) / repeats

        benchmark.group = ", ".join(cell)
        benchmark.pedantic(replay, rounds=ROUNDS)
        if benchmark.stats:
            medians[cell][arm] = benchmark.stats["median"] * 1e6

    yield measure
    torch.cuda.empty_cache()


@pytest.fixture
def tabulate():
    """tabulate(title, row) adds a row, given as a dict by column, to the table of that title."""
    return lambda title, row: tables[title].append(row)


def kernel_rows():
    for (stage, cell), arms in medians.items():
        ours, peers = arms.get("ours"), arms.get("peers")
        controls = ", ".join(f"{arm} {value:,.1f}" for arm, value in arms.items() if arm not in ("ours", "peers"))
        yield {
            "Stage": stage,
            "Cell": cell,
            "Ours": f"{ours:,.1f}" if ours else "",
            "Peers": f"{peers:,.1f}" if peers else "",
            "Peers / ours": f"{peers / ours:.2f}" if ours and peers else "",
            "Our control": controls,
        }


def markdown(title, rows):
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return f"\n## {title}\n\n" + "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def pytest_terminal_summary(terminalreporter, config):
    if found := ({"Microseconds": list(kernel_rows())} if medians else {}) | tables:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else get_cpu_info()["brand_raw"]
        text = f"{device}, torch {torch.__version__}, Triton {triton.__version__}\n"
        text += "".join(markdown(*table) for table in found.items())
        terminalreporter.write(f"\n{text}")
        if path := config.getoption("table"):
            path.write_text(text)
