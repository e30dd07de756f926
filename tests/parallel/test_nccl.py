"""Whose NCCL's settings are. It needs no NCCL."""

import os
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from dsa_runtime.parallel import nccl


@pytest.fixture
def seen_by_nccl(monkeypatch, tmp_path):
    """Makes a communicator, and gives the graph mixing that NCCL would have read."""
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "nccl.conf"))
    for name in nccl.STREAM_SETTINGS:
        monkeypatch.delenv(name, raising=False)
    seen, backend = [], Mock()
    backend().eager_connect_single_device = lambda device: seen.append(os.environ.get(nccl.GRAPH_MIXING))
    monkeypatch.setattr(dist, "ProcessGroupNCCL", backend, raising=False)

    def connect():
        before = dict(os.environ)
        with nccl.connecting():
            assert os.environ["TORCH_NCCL_BLOCKING_WAIT"] == "1"  # which keeps torch's watchdog from starting
            nccl.new_communicator(None, 0, 2, torch.device("cpu"), None)
        assert dict(os.environ) == before
        return seen.pop()

    return connect


def test_graph_mixing_is_off_only_while_nccl_reads_it(seen_by_nccl):
    assert seen_by_nccl() == "0"


def test_a_variable_of_the_users_stays(seen_by_nccl, monkeypatch):
    monkeypatch.setenv("NCCL_GRAPH_MIXING_SUPPORT", "1")
    assert seen_by_nccl() == "1"


@pytest.mark.parametrize(
    ("line", "seen"), [("NCCL_GRAPH_MIXING_SUPPORT=1", None), ("#NCCL_GRAPH_MIXING_SUPPORT=1", "0")]
)
def test_so_does_a_line_in_nccls_file(seen_by_nccl, tmp_path, line, seen):
    (tmp_path / "nccl.conf").write_text(f"NCCL_DEBUG=WARN\n{line}\n")
    assert seen_by_nccl() == seen


@pytest.mark.parametrize(("backends", "seen"), [("cpu:gloo,cuda:nccl", None), ("cpu:gloo", "0")])
def test_nothing_is_set_beside_the_users_nccl_groups(seen_by_nccl, monkeypatch, backends, seen):
    monkeypatch.setitem(dist.distributed_c10d._world.pg_map, "a group", None)
    monkeypatch.setattr(dist, "get_backend_config", {"a group": backends}.get)
    assert seen_by_nccl() == seen
