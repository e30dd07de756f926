"""Times graph replays on the GPU's clock, and tabulates the arms of each cell side by side."""

from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import triton
from cpuinfo import get_cpu_info

from tests.benchmarks import report
from tests.benchmarks.timing import capture, replay_seconds
from tests.releases import releases

ROUNDS = 15
medians = defaultdict(dict)  # by cell, then by arm, in microseconds
tables = defaultdict(list)
engine_seconds = defaultdict(dict)  # by cell, then by engine


class DeviceClock:
    """A timer for pytest-benchmark that moves only by what a cell has measured itself, mostly with CUDA events."""

    __name__ = "cuda_events"
    now = 0.0

    def __call__(self):
        return self.now


CLOCK = DeviceClock()


def pytest_addoption(parser):
    parser.addoption("--table", type=Path, help="also write the results to this Markdown file, and any chart beside it")
    parser.addoption("--rank", default="", help="overrides for the whole rank, which then runs without its peers")
    parser.addoption("--laps", type=int, default=60, help="how many prompts of a cell go to servers that take turns")


def pytest_generate_tests(metafunc):
    if "arm" in metafunc.fixturenames:
        metafunc.parametrize("arm", ["ours", *releases()])


def pytest_collection_modifyitems(items):
    for item in items:
        if {"timed", "compared"} & set(item.fixturenames):
            item.add_marker(pytest.mark.benchmark(timer=CLOCK))


@pytest.fixture(scope="session")
def needs_sglang(pytestconfig):
    """Skips a benchmark of SGLang's whole rank, unless this run includes SGLang."""
    if find_spec("sglang") is None:
        pytest.skip("SGLang is not installed")
    if pytestconfig.getoption("rank").split():
        pytest.skip("--rank is for our engine alone")


@pytest.fixture
def timed(benchmark):
    """timed(cell, arm, works, repeats) times the fastest of `works`, each of which does the job `repeats` times."""

    def measure(cell, arm, works, repeats=1):
        graph = min(map(capture, works), key=lambda graph: min(replay_seconds(graph) for _ in range(3)))

        def replay():
            CLOCK.now += replay_seconds(graph) / repeats

        benchmark.group = f"{cell.stage}, {cell.name}"
        benchmark.pedantic(replay, rounds=ROUNDS)
        if benchmark.stats:
            medians[cell][arm] = benchmark.stats["median"] * 1e6

    yield measure
    torch.cuda.empty_cache()


@pytest.fixture
def side_by_side(capsys):
    """side_by_side(cell, engine, seconds) adds a figure to the table of whole engines, and prints it at once."""

    def record(cell, engine, seconds):
        engine_seconds[cell][engine] = seconds
        with capsys.disabled():
            print(f"\n{engine}: {cell}: {seconds * 1e3:,.2f} ms", flush=True)

    return record


@pytest.fixture
def compared(benchmark, side_by_side):
    """compared(cell, engine, measure, rounds) adds the median of some calls of `measure`, which returns seconds."""

    def record(cell, engine, measure, rounds):
        def run():
            CLOCK.now += measure()

        benchmark.group = cell
        benchmark.pedantic(run, rounds=rounds)
        if benchmark.stats:
            side_by_side(cell, engine, benchmark.stats["median"])

    return record


@pytest.fixture
def tabulate():
    """tabulate(title, row) adds a row, given as a dict by column, to the table of that title."""
    return lambda title, row: tables[title].append(row)


@pytest.fixture(name="report")
def tabulate_and_print(tabulate):
    """For a benchmark that takes minutes, each row is also printed as it comes."""
    return lambda title, row: (tabulate(title, row), print(title, row, flush=True))


def pytest_terminal_summary(terminalreporter, config):
    if engine_seconds:
        title = ": ".join(filter(None, [report.ENGINES_TITLE, config.getoption("rank")]))
        tables[title] = report.engine_rows(engine_seconds)
    if found := (report.kernel_tables(medians) if medians else {}) | tables:
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else get_cpu_info()["brand_raw"]
        text = f"{device}, torch {torch.__version__}, Triton {triton.__version__}\n"
        text += "".join(report.markdown(*table) for table in found.items())
        terminalreporter.write(f"\n{text}")
        if path := config.getoption("table"):
            path.write_text(text)
            if medians:
                report.chart(medians, device, path.with_suffix(".svg"))
            elif any(map(report.speed_up, engine_seconds.values())):
                report.engine_chart(engine_seconds, device, path.with_suffix(".svg"))
