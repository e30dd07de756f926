"""plan, profile and doctor on the GPU."""

import gc
import json
import shutil
from collections import defaultdict

import pytest
import torch

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.kernels.hopper import attend
from dsa_runtime.tools.doctor.kernels import against_references
from tests.checkpoints import random_prompts
from tests.stepping import driven

pytestmark = pytest.mark.gpu

GLM = "model=glm-5.2", "model.weights=random", "model.layers=7", "cache.dtype=fp8"


@pytest.mark.whole_gpu
def test_a_closed_engine_leaves_only_the_workspaces_of_cublas():
    """Each has 32 MiB. Loading makes the embedding in float32, which has 3,630."""
    gc.collect()
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    overrides = [*GLM, "scheduler.max_requests=1", "cache.tokens=32768"]
    # The default stream has its workspace from earlier tests.
    with torch.cuda.stream(torch.cuda.Stream()), Engine.from_overrides(overrides) as engine:
        engine.generate(random_prompts(300), SamplingParams(max_tokens=2))
    assert torch.cuda.memory_reserved() - held < 256 * 2**20


@pytest.mark.whole_gpu
def test_the_plan_is_what_the_engine_admits(run_json, record_property):
    """With the card named, as on a machine without it. The pool takes all the memory that is left, garbage included."""
    if (card := torch.cuda.get_device_name().split()[1].lower()) not in ("h100", "h200"):
        pytest.skip("plan does not know this card")
    overrides = [*GLM, "scheduler.max_requests=32", "spec=tree"]
    planned = run_json("plan", *overrides, f"gpu={card}")[1]["max_tokens"]
    held = torch.cuda.memory_reserved()
    cycle = [torch.empty(2**33, dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)
    gc.collect()  # now it is old, and outlasts the automatic collections
    del cycle
    with Engine.from_overrides(overrides) as engine:
        assert torch.cuda.mem_get_info()[0] < 10 * 2**30
        params = SamplingParams(max_tokens=8, prompt_logprobs=True, temperature=1, top_p=0.9, ignore_eos=True)
        outputs = engine.generate(random_prompts(70_000, *[300] * 31), params)
        assert all(torch.tensor(output.prompt_logprobs).isfinite().all() for output in outputs)
        stats = engine.stats()
    steady = stats["memory_phases"]["steady"]
    record_property("tokens", {"planned": planned, "admitted": stats["capacity_tokens"], **steady})
    assert planned == pytest.approx(stats["capacity_tokens"], rel=0.02), f"torch held {held:,} bytes beforehand"
    assert abs(steady["unexplained"]) < 0.02 * steady["driver"]
    with pytest.raises(DsaError, match="does not fit"):
        Engine.from_overrides([*overrides, f"cache.tokens={int(1.02 * planned)}"])


def kernels_of_stage(folder, stage):
    """A line for each name. Unequal counts mean a wrong attribution, and one long launch means a stall."""
    durations = defaultdict(list)
    for event in json.loads((folder / "profile.trace.json").read_text())["traceEvents"]:
        if event["args"].get("stage") == stage:
            durations[event["name"]].append(event["dur"])
    return "\n".join(
        f"{folder.name} {stage}: {len(us):4} launches, {sum(us):7.1f} us, longest {max(us):6.1f} us: {name[:90]}"
        for name, us in sorted(durations.items())
    )


@pytest.mark.whole_gpu
@pytest.mark.skipif(not shutil.which("nsys"), reason="Nsight Systems is not installed")
def test_the_stages_add_up_and_agree_with_nsight(run_json, tmp_path):
    overrides = *GLM, "scheduler.max_requests=1", "cache.tokens=32768"
    ours, theirs = (
        run_json("profile", *overrides, *flags, "--out", tmp_path / name)[1]
        for name, flags in (("cupti", []), ("nsys", ["--nsys"]))
    )
    assert (tmp_path / "nsys/profile.nsys-rep").exists()
    for name, found in (("cupti", ours), ("nsys", theirs)):
        print(name, found["stages"], kernels_of_stage(tmp_path / name, "other"), sep="\n")
    for found in (ours, theirs):
        assert found["total_us"] == pytest.approx(ours["step_us"], rel=0.05)
        assert 1 <= found["graph_launches"] < 1.2 and found["other_launches"] == 0
        assert found["stages"]["attend"]["kernels"] == 7 and found["stages"]["select"]["kernels"] == 2 * 4
    one, other = ({k: v["us"] for k, v in found["stages"].items() if k != "idle"} for found in (ours, theirs))
    assert one == pytest.approx(other, rel=0.05, abs=10), (ours["stages"], theirs["stages"])


def test_a_prefill_by_stage(run_json):
    found = run_json("profile", "profile.phase=prefill", "profile.batch=2", "scheduler.max_requests=2")[1]
    assert found["stages"]["attend"]["kernels"] == 4 * 2 + 2  # two for each layer, and the unions of each selection
    assert found["graph_launches"] == 2  # with the page tables' update


@pytest.mark.parametrize(
    "overrides", ["spec=mtp", "spec=tree cache.dtype=fp8 indexer.fused=false", "spec=dspark spec.rows=4"]
)
def test_doctor_promotes_the_embedded_model(run_json, overrides):
    code, found = run_json("doctor", "scheduler.max_requests=2", *overrides.split())
    assert (code, found["reasons"]) == (0, [])


@pytest.mark.parametrize("model", ["glm-5.2", "glm-5.2-nvfp4", "deepseek-v3.2", "glm-5.3-flash"])
def test_doctor_finds_the_kernels_of_a_rank_of_eight_right(model):
    """Only at these widths do the fused kernels run. The check raises if one differs from its reference."""
    rank = f"model={model}", "model.weights=random", "model.layers=5", "parallel.tp=8", "parallel.alone=true"
    limits = "cache.dtype=fp8", "cache.tokens=8192", "scheduler.max_requests=1", "graphs.enabled=false"
    with driven([*rank, *limits]) as driver:
        verdict = against_references(driver)
    print(verdict)
    assert "ops in use" in verdict


def test_doctor_names_a_wrong_kernel(run_json, monkeypatch):
    right = attend.attend
    monkeypatch.setattr(attend, "attend", lambda call, *rest: right(call._replace(scale=0.8 * call.scale), *rest))
    code, found = run_json("doctor", "scheduler.max_requests=2")
    assert code == 4 and "kernels: these differ from their references: attend by" in found["reasons"][0]
