"""Without a GPU the kernels run in Triton's interpreter, which must be chosen before they are imported."""

import io
import json
import os
import sys
from functools import cache

import pytest
import torch

from dsa_runtime.kernels.backend import Backend, find_backend
from tests import interpreter

ON_GPU = torch.cuda.is_available()
if not ON_GPU:
    interpreter.enable()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_sessionstart():
    """torch lists the functions that follow `with torch.device(...)` once, at the first call inside such a block.

    transformers replaces `torch.linspace` while it loads a model. If that made the list, the real one would be missing
    from it, and would ignore `on_device` for the rest of the process.
    """
    with torch.device("meta"):
        torch.empty(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (ON_GPU and torch.cuda.get_device_capability() == (9, 0)):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def memory_returned():
    """Other workers share the card."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def on_device():
    """New tensors land on the GPU if there is one."""
    with torch.device("cuda" if ON_GPU else "cpu"):
        yield


@pytest.fixture
def triton_alone(monkeypatch):
    """Call it to have engines and the public ops go on as on a GPU that is not a Hopper."""
    return lambda: monkeypatch.setattr("dsa_runtime.kernels.backend.is_hopper", lambda device: False)


@pytest.fixture(params=["reference", "tuned", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    """Each backend in turn. "tuned" is the device's fastest, so on a Hopper "triton" is a third."""
    if request.param == "tuned":
        return find_backend(torch.device("cuda" if ON_GPU else "cpu"))
    return Backend(request.param)


@pytest.fixture
def path(backend):
    """Picks an op's implementation, for each backend in turn."""
    return lambda op: op.pick(backend)


@pytest.fixture
def run_command(capsys, monkeypatch, tmp_path):
    """Gives dsa-runtime's status, output and errors. It runs in an empty folder, which must stay so."""
    from dsa_runtime.cli import main

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as leaving:
            code = leaving.code
        assert list(folder.iterdir()) == []
        return code, *capsys.readouterr()

    (folder := tmp_path / "empty").mkdir()
    monkeypatch.chdir(folder)
    return run


@pytest.fixture
def run_json(run_command):
    """Gives the status, and the one object that --json prints."""

    def run(*arguments):
        code, out, err = run_command(*arguments, "--json")
        assert code != 2, err
        found = json.loads(out, parse_constant=pytest.fail)
        assert found["format"] == 1
        return code, found

    return run


@pytest.fixture(scope="module")
def followers():
    from tests.ranks import Followers  # it imports the kernels

    with Followers() as waiting:
        yield waiting


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint(shape, fp8, mtp) is written once and must not be changed."""
    from tests.checkpoints import write_checkpoint  # it imports the kernels

    return cache(
        lambda shape="glm", fp8=False, mtp=False: write_checkpoint(tmp_path_factory.mktemp(shape), shape, fp8, mtp)
    )
