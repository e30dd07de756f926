import json
import time
from xml.etree import ElementTree

import pytest

from dsa_runtime.ops import attention
from dsa_runtime.runner.model_runner import ModelRunner
from dsa_runtime.tools.profile.record import Launch, most_alike, ranges_of_kernels
from dsa_runtime.tools.profile.timeline import STAGES, Range, Span, Timeline, open_at


def test_ranges_are_found_around_each_time():
    ranges = [Range("select", 2, 4), Range("round", 0, 10), Range("draft", 0, 5), Range("attend", 6, 7)]
    assert open_at(ranges, [6.5, 3, 11, 1]) == [
        ("round", "attend"),
        ("round", "draft", "select"),
        (),
        ("round", "draft"),
    ]


def test_a_replay_gets_the_ranges_of_the_call_that_it_repeats():
    """A prompt's last chunk runs in a smaller bucket, where one kernel serves other stages."""
    large = [Launch("cublas", ("gemm",)), Launch("gemm", ("moe",)), Launch("gemm", ("moe",))]
    small = [Launch("gemm", ("gemm",)), Launch("gemm", ("moe",)), Launch("gemm", ("moe",)), Launch("mix", ("moe",))]
    replayed = ["gemm", "gemm", "gemm", "unknown"]  # with one record lost
    assert ranges_of_kernels(replayed, most_alike(replayed, [large, small])) == [("gemm",), ("moe",), ("moe",), ()]
    assert most_alike(["cublas", "gemm", "gemm"], [small, large]) is large


def test_overlapping_kernels_share_the_time_out():
    spans = [
        Span("a", ("round", "draft", "attend"), 0, 4),
        Span("b", ("round", "verify", "prologue", "gemm"), 1, 6),  # launched early, it waits for a
        Span("c", ("round", "verify", "gemm"), 9, 10, stream=1),
        Span("d", ("round", "verify", "moe"), 8, 14),
        Span("e", ("round", "commit", "move"), 14, 15),
        Span("copy", (), 16, 20, is_kernel=False),
    ]
    timeline = Timeline.of_launches(spans, [7, 7, 7, 7, None], steps=2, drafts=True)
    times = {name: 2 * stage["us"] for name, stage in timeline.stages().items() if stage["us"]}
    assert times == {"draft": 4, "prologue": 2, "dense GEMMs": 2, "MoE": 4, "accept": 1, "other": 4, "idle": 3}
    assert (timeline.graph_launches, timeline.other_launches, timeline.streams) == (1, 1, 2)


@pytest.mark.parametrize("phase", ["decode", "prefill"])
def test_a_planted_delay_lands_in_its_stage(run_json, checkpoint, monkeypatch, tmp_path, phase):
    """On a clock that moves only inside attention, by a second for each call."""
    clock, dequantize = [0.0], attention.dequantize

    def tick(*arguments):
        clock[0] += 1
        return dequantize(*arguments)

    monkeypatch.setattr(attention, "dequantize", tick)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    model = f"model.path={checkpoint('glm', False, True).folder}", "model.layers=2", "spec.steps=2", "device=cpu"
    workload = f"profile.phase={phase}", "profile.batch=3", "profile.steps=2", "profile.context=80"
    code, found = run_json("profile", *model, *workload, "--out", tmp_path)
    assert (code, found["clock"], tuple(found["stages"])) == (0, "wall", STAGES)
    assert {name: s["us"] / 1e6 for name, s in found["stages"].items() if s["us"]} == {"attend": 2, "draft": 2}
    assert found["total_us"] == found["step_us"]
    events = json.loads((tmp_path / "profile.trace.json").read_text())["traceEvents"]
    assert sum(e["dur"] for e in events if (e["name"], e["tid"]) == ("attend", 0)) == 4e6
    assert "dense GEMMs" in "".join(ElementTree.parse(tmp_path / "profile.svg").getroot().itertext())


def test_a_cpu_says_that_it_gives_wall_time(run_command, checkpoint):
    code, out, _ = run_command("profile", f"model.path={checkpoint().folder}", "device=cpu", "profile.steps=2")
    assert code == 0 and "Wall time on a CPU, not GPU time" in out and "after warm-up" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--nsys", "this would run on the CPU"),
        ("profile.batch=65", "exceeds scheduler.max_requests"),
        ("profile.batch=8 profile.context=8000", "does not fit"),
        ("profile.context=100", "leaves no room for a prompt"),
        ("profile.phase=verify", "profile.phase must be decode or prefill"),
    ],
)
def test_a_mistake(run_command, arguments, cause):
    code, out, err = run_command("profile", "device=cpu", *arguments.split())
    assert (code, out) == (2, "") and cause in err


def test_a_calibrated_budget_is_held_still(run_json, monkeypatch):
    widths, launch = [], ModelRunner.launch
    monkeypatch.setattr(
        ModelRunner, "launch", lambda self, scheduled: widths.append(scheduled.width) or launch(self, scheduled)
    )
    drafter = "spec=dspark", "spec.windows=confidence", "spec.calibration_s=0"
    _, found = run_json("profile", *drafter, "profile.context=200", "profile.steps=4")
    [width] = set(widths[-8:])
    assert found["workload"]["text"].endswith(f"{width} rows a request")
