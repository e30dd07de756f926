"""The check that launches which overlap give what they give one at a time."""

import pytest
import torch

from dsa_runtime.kernels import dense_choice, dense_chunk, head_tiles, moe
from dsa_runtime.kernels.hopper import nvrtc
from tests.tensors import same_bits


def wait_after_every_kernel(monkeypatch):
    def waiting(launch):
        def call(*arguments, **options):
            torch.cuda.synchronize()
            launch(*arguments, **options)
            torch.cuda.synchronize()

        return call

    monkeypatch.setattr(nvrtc.Kernel, "__call__", waiting(nvrtc.Kernel.__call__))
    for launchers in dense_choice, dense_chunk, head_tiles, moe:
        monkeypatch.setattr(launchers, "launch", waiting(launchers.launch))


def assert_same_without_overlap(layers, replays):
    """Each of `layers` takes the output of the one before, so a kernel that starts too early shows."""
    with pytest.MonkeyPatch.context() as patches:
        wait_after_every_kernel(patches)
        expected = layers()
    assert expected.isfinite().all() and expected.any()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = layers()
    for _ in range(replays):
        graph.replay()
        assert same_bits(found, expected)
