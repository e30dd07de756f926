import json
import shutil
import sqlite3
import subprocess
import sys
from collections import defaultdict

import pytest
import torch

from dsa_runtime import Engine
from dsa_runtime.graphs.streams import count_streams, overlap
from dsa_runtime.models.source import DEMO

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layers", [2, 22])
def test_streams_do_not_grow_with_depth(layers, tmp_path):
    config = json.loads((DEMO / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "indexer_types": ["full"] * layers, "mlp_layer_types": None}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Engine.from_overrides(
        [f"model.path={tmp_path}", "model.weights=random", "scheduler.max_requests=1"]
    ) as engine:
        assert count_streams(engine._runner.decode.graphs[1, 8192].replay) == 2


def test_the_count_sees_a_wrong_issue_order():
    ours, theirs, stream = torch.ones(2**20, device="cuda"), torch.ones(2**20, device="cuda"), torch.cuda.Stream()

    def side_first(main, side):
        current = torch.cuda.current_stream()
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            side()
        main()
        current.wait_stream(stream)

    def streams(fork):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(21):
                ours.neg_()
                fork(ours.neg_, theirs.neg_)
        return count_streams(graph.replay)

    assert streams(overlap) == 2 < streams(side_first)


THREE_REPLAYS = """
from dsa_runtime import Engine, SamplingParams
with Engine.from_overrides(["scheduler.max_requests=1"]) as engine:
    engine.generate([list(range(200))], SamplingParams(max_tokens=4, ignore_eos=True))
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
    assert len(replays) == 3
    for times in replays.values():
        assert all(0 < times[stage] < times["decode"] for stage in ("prologue", "select", "attend", "moe", "sample"))
