import json
import shutil
import sqlite3
import subprocess
import sys
from collections import defaultdict

import pytest
import torch

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.graphs import streams
from dsa_runtime.graphs.bucketed import GraphPool
from dsa_runtime.graphs.region import Region
from dsa_runtime.weights.files import DEMO

pytestmark = pytest.mark.gpu

FORKING = "round", "prefill", "processed round", "processed prefill"


def narrow_model(folder, indexers, *overrides):
    """The MTP layer owns one of the indexers, and does not share its selection, so that it forks in every step."""
    layers, config = indexers - 1, json.loads((DEMO / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "indexer_types": ["full"] * layers, "mlp_layer_types": None}
    (folder / "config.json").write_text(json.dumps(config | {"index_share_for_mtp_iteration": False}))
    return Engine.from_overrides(
        [f"model.path={folder}", "model.weights=random", "scheduler.max_requests=1", *overrides]
    )


def side_first(main, side, enabled=True):
    current, other = torch.cuda.current_stream(), streams._side_stream(torch.cuda.current_stream())
    other.wait_stream(current)
    with torch.cuda.stream(other):
        second = side()
    first = main()
    current.wait_stream(other)
    return first, second


@pytest.mark.parametrize("spec", ["spec=mtp", "spec=tree"])
@pytest.mark.parametrize("indexers", [2, 22])
def test_streams_do_not_grow_with_depth(indexers, spec, tmp_path):
    with narrow_model(tmp_path, indexers, spec) as engine:
        assert engine.stats()["streams"] == dict.fromkeys(FORKING, 2) | {"transfer": 1}


def test_an_engine_that_issues_the_side_stream_first_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("dsa_runtime.kernels.prologue.overlap", side_first)
    with pytest.raises(
        DsaError, match=r"The region [a-z ]+ replays on \d+ streams, more than graphs.max_streams=2"
    ) as why:
        narrow_model(tmp_path, 22)
    print(why.value)


def test_any_region_is_held_to_the_bound():
    ours, theirs = torch.ones(2, 2**20, device="cuda")

    def capture(fork):
        def forks(inputs, context):
            for _ in range(21):
                ours.neg_()
                fork(ours.neg_, theirs.neg_)
            return inputs

        region = Region("forks", forks, *torch.zeros(2, 1, device="cuda"), [1], [1])
        region.run_every_bucket()
        region.capture(GraphPool(ours.device), max_streams=2)
        return region.streams

    assert capture(streams.overlap) == 2
    with pytest.raises(DsaError, match="The region forks replays on"):
        capture(side_first)


def test_the_count_leaves_a_running_profiler_alone(tmp_path):
    with torch.profiler.profile(acc_events=True) as profiler, narrow_model(tmp_path, 2) as engine:
        engine.generate([list(range(200))], SamplingParams(max_tokens=2))
        assert engine.stats()["streams"] == dict.fromkeys([*FORKING, "transfer"], "not measured")
    assert "attend_kernel" in {event.name for event in profiler.events()}


THREE_REPLAYS = """
from dsa_runtime import Engine, SamplingParams
with Engine.from_overrides(["scheduler.max_requests=1", "spec=tree"]) as engine:
    engine.submit(list(range(200)), SamplingParams(ignore_eos=True))
    for _ in range(4):
        engine._core.step()
    assert set(engine.stats()["streams"].values()) == {"not measured"}
"""
# A replayed kernel names a node of the instantiated graph, which names the node that was made inside a range.
STAGE_TIMES = """
SELECT kernel.correlationId, coalesce(stage.text, name.value), sum(kernel.end - kernel.start)
FROM CUPTI_ACTIVITY_KIND_KERNEL kernel
JOIN CUDA_GRAPH_NODE_EVENTS copy ON copy.graphNodeId = kernel.graphNodeId
JOIN CUDA_GRAPH_NODE_EVENTS made ON made.graphNodeId = copy.originalGraphNodeId
JOIN NVTX_EVENTS stage ON made.start BETWEEN stage.start AND stage.end
LEFT JOIN StringIds name ON name.id = stage.textId
GROUP BY 1, 2
"""


@pytest.mark.skipif(not shutil.which("nsys"), reason="Nsight Systems is not installed")
def test_stages_keep_their_gpu_time_under_replay(tmp_path):
    options = ["-t", "cuda,nvtx", "--cuda-graph-trace=node", "-s", "none", "--cpuctxsw=none", "--export=sqlite"]
    subprocess.run(
        ["nsys", "profile", *options, "-o", tmp_path / "run", sys.executable, "-c", THREE_REPLAYS], check=True
    )
    replays = defaultdict(dict)
    for launch, stage, nanoseconds in sqlite3.connect(tmp_path / "run.sqlite").execute(STAGE_TIMES):
        replays[launch][stage] = nanoseconds
    transfer, prefill, *rounds = (replays[launch] for launch in sorted(replays)[-5:])  # after those of start-up
    assert set(transfer) == {"transfer"} and 0 < prefill["attend"] < prefill["prefill"]
    for times in rounds:
        assert sum(times[stage] for stage in ("draft", "verify", "accept", "commit")) <= times["round"]
        assert all(0 < times[stage] < times["round"] for stage in ("prologue", "select", "attend", "moe", "sample"))
