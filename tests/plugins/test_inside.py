"""Runs the tests that need SGLang or vLLM, each in a process of its own, since importing either changes much.

They need no GPU and use none. SGLang is the installed one, or each folder in SGLANG_PACKAGES, separated as in PATH.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.plugins.packages import ROOT, declare_entry_points, is_installed

SGLANG_FOLDERS = os.environ.get("SGLANG_PACKAGES", "").split(os.pathsep)


def run_inside(file, folders, tmp_path):
    path = [declare_entry_points(tmp_path), ROOT, *folders, os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, map(str, path))),
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name(file)]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-8000:] + run.stderr[-2000:]


@pytest.mark.slow
@pytest.mark.parametrize("folder", SGLANG_FOLDERS, ids=lambda folder: Path(folder).name or "installed")
def test_inside_sglang(folder, tmp_path):
    if not folder and not is_installed("sglang.launch_server", sys.path):
        pytest.skip("SGLang is not installed")
    run_inside("inside_sglang.py", [folder], tmp_path)


@pytest.mark.slow
def test_inside_vllm(tmp_path):
    if not is_installed("vllm", sys.path):
        pytest.skip("vLLM is not installed")
    run_inside("inside_vllm.py", [], tmp_path)
