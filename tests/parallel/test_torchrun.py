"""Ranks that torchrun has started."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from dsa_runtime import DsaError, Engine, SamplingParams
from tests.ranks import wait_until_serving

TWO = "device=cpu", "parallel.tp=2"
TORCHRUN = sys.executable, "-m", "torch.distributed.run"
ON_ONE_HOST = *TORCHRUN, "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
ON_ONE_HOST += "--local-addr=127.0.0.1", "-m", "dsa_runtime"
GENERATE = "generate", *TWO, "sampling.max_tokens=8", "--prompt", "import os\n", "--json"
MANUAL = Path(__file__).parents[2] / "docs" / "parallel.md"


def text_of_one_rank():
    with Engine({"device": "cpu"}) as engine:
        return engine.generate(["import os\n"], SamplingParams(max_tokens=8))[0].text


@pytest.mark.slow
def test_rank_0_alone_prints():
    run = subprocess.run([*ON_ONE_HOST, *GENERATE], capture_output=True, text=True)
    assert run.returncode == 0 and run.stderr.count("capacity ") == 1, run.stderr
    assert json.loads(run.stdout)["text"] == text_of_one_rank()


def test_it_must_start_as_many_as_the_layout_has(monkeypatch, run_command):
    for key, value in {"RANK": "0", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(key, value)
    with pytest.raises(DsaError, match=r"torchrun started 4 processes, but .* is 2"):
        Engine.from_overrides(TWO)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    assert "torchrun started 4 processes" in run_command("generate", "--prompt", "import")[2]


def test_sigterm_drains():
    call = {"prompt": "import os\n", "max_tokens": 30, "ignore_eos": True}
    call |= {"stream": True, "stream_options": {"include_usage": True}}
    with subprocess.Popen([*ON_ONE_HOST, "serve", *TWO, "serve.port=0"], stderr=subprocess.PIPE, text=True) as torchrun:
        try:
            url, log = wait_until_serving(torchrun.stderr)
            with httpx.stream("POST", f"{url}/completions", json=call, timeout=60) as answer:
                next(lines := answer.iter_lines())
                torchrun.send_signal(signal.SIGTERM)
                *_, last, done = filter(None, lines)
            log += torchrun.communicate(timeout=60)[1]
        finally:
            torchrun.terminate()
    assert (json.loads(last[6:])["usage"]["completion_tokens"], done) == (30, "data: [DONE]")
    assert "draining 1 open" in log and "dsa-runtime: error" not in log and "terminate called" not in log, log


@pytest.mark.slow
def test_the_manuals_command_puts_rank_0_on_the_host_that_it_names():
    """Its store listens on every interface, so both hosts run in a network namespace that has only loopback."""
    if not shutil.which("ip") or subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode:
        pytest.skip("needs ip, and leave to make a network namespace")
    options = re.search(r"^torchrun (--nnodes 2 .*) \\$", MANUAL.read_text(), re.MULTILINE)[1]
    options = options.replace("--nproc-per-node 8", "--nproc-per-node 1").replace("HOST", "127.0.0.1")

    def host(number):
        own = options.replace("--node-rank N", f"--node-rank {number}").split()
        command = shlex.join([*TORCHRUN, *own, "-m", "dsa_runtime", *GENERATE])
        return f"{command} | sed 's/^/host {number}: /'"

    script = f"set -eo pipefail; ip link set lo up; {host(1)} & {host(0)}; wait $!"
    run = subprocess.run(["unshare", "-rn", "bash", "-c", script], capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout.removeprefix("host 0: "))["text"] == text_of_one_rank()
