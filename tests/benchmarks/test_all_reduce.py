"""The fused all-reduce beside the norm kernel that it replaces. The ranks are streams on one GPU, with no NVLink."""

from statistics import median

import pytest
import torch

from dsa_runtime.ops.rowwise import add_rms_norm_fp8
from tests.benchmarks.timing import median_seconds
from tests.gpu.test_all_reduce import all_forms, assert_matches_float64, draw
from tests.stream_ranks import StreamRanks, process_for_streams
from tests.tensors import tuned_backend

pytestmark = pytest.mark.gpu

WIDTH, CALLS = 6144, 200
TITLE = "Microseconds a call, at GLM-5.2's width. Ranks are streams that share one GPU: NVLink is unmeasured"


def chain(sum_and_norm, rows):
    """Each call takes the results of the one before, as in a model."""
    x = residual = torch.zeros(rows, WIDTH, dtype=torch.bfloat16)
    gain = torch.ones(WIDTH)
    for _ in range(CALLS):
        x, residual, *_ = sum_and_norm(x, residual, gain, 1e-5)


def norm_microseconds(rows):
    return median_seconds(lambda: chain(add_rms_norm_fp8.pick(tuned_backend()), rows)) / CALLS * 1e6


def check_sums(ranks, count, rows):
    shares, residual, gain = draw(count, WIDTH)
    for outputs in ranks.run(lambda rank, fused: all_forms(fused, shares[rank, :rows], residual[:rows], gain)):
        assert_matches_float64(outputs, shares[:, :rows], residual[:rows], gain)


def fused_microseconds(count, rows):
    ranks = StreamRanks(count, WIDTH)
    check_sums(ranks, count, rows)
    times = []
    graphs, _ = ranks.capture(lambda rank, fused: chain(lambda *arguments: fused.sum_and_norm(*arguments, True), rows))
    for _ in range(15):
        before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        ranks.replay(graphs)  # the timed launches queue behind these, so the host's delay is not counted
        before.record(ranks.streams[0])
        ranks.replay(graphs)
        after.record(ranks.streams[0])
        torch.cuda.synchronize()
        times.append(before.elapsed_time(after) / CALLS * 1e3)
    assert not ranks.failed
    return median(times)


def test_latency(tabulate):
    with process_for_streams() as apart:
        for rows in 1, 4, 8, 16, 32:
            row = {"Rows": rows, "Norm kernel alone": f"{apart(norm_microseconds, rows):.1f}"}
            for count in 2, 4, 8:
                row[f"Fused, {count} ranks"] = f"{apart(fused_microseconds, count, rows):.1f}"
            tabulate(TITLE, row)
