import gc
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from dsa_runtime import SamplingParams
from dsa_runtime.graphs.bucketed import GraphPool
from dsa_runtime.graphs.region import Region


def test_work_is_padded_to_the_smallest_bucket():
    seen = []

    def double(inputs, context):
        seen.append((inputs.tolist(), context))
        return 2 * inputs

    region = Region("double", double, torch.zeros(8, dtype=torch.int32), torch.zeros(8), [1, 4, 8], [100, 1000])
    assert region([1, 2, 3, 4, 5], 101).tolist() == [2, 4, 6, 8, 10]
    assert region([7, 8], 100).tolist() == [14, 16]
    assert seen == [([1, 2, 3, 4, 5, 0, 0, 0], 1000), ([7, 8, 0, 0], 100)]


@pytest.mark.gpu
def test_living_pools_share_no_capture_stream_and_so_no_workspace(on_device):
    matrix = torch.ones(8, 2**16)

    def captured():
        streams = []

        def multiply(inputs, context):
            streams.append(torch.cuda.current_stream())
            return inputs * (matrix @ matrix.T)[0]

        region = Region("multiply", multiply, torch.zeros(8), torch.zeros(8), [8], [1])
        region.run_every_bucket()
        region.capture(pool := GraphPool(matrix.device), max_streams=1)
        return region, pool, streams[-1]

    gc.collect()
    (_, first_pool, one), (second, _second_pool, other) = captured(), captured()
    assert one != other
    first_pool.release()
    assert captured()[2] == one
    assert second([1, 2], 1).tolist() == [2**16, 2**17]


def test_every_rank_checks_its_streams_with_the_same_replays(monkeypatch):
    """Also one that another profiler watches. Otherwise their collectives would not match."""
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    for _ in range(20):
        region, replayed = Region("round", None, None, None, [64, 1, 8], [10]), []
        region.graphs = {(rows, 10): Mock(replay=partial(replayed.append, rows)) for rows in (8, 64, 1)}
        region._check_streams(2)
        assert replayed == [1, 64]


def test_stages_carry_nvtx_ranges(checkpoint, monkeypatch):
    open_ranges, nested = [], set()

    @contextmanager
    def annotate(name, domain):
        open_ranges.append(name)
        nested.add((open_ranges[0], name))
        yield
        open_ranges.pop()

    with checkpoint("glm", False, True).engine("spec=tree") as engine:
        monkeypatch.setattr("nvtx.annotate", annotate)
        engine.generate([list(range(30))], SamplingParams(max_tokens=2))
    stages = ("prologue", "select", "attend", "gemm", "moe", "sample")
    assert {(step, stage) for step in ("prefill", "round") for stage in stages} <= nested
    assert {("round", stage) for stage in ("draft", "verify", "accept", "commit")} <= nested
