import json
import os
import re
import subprocess
import sys
from pathlib import Path

from dsa_runtime import kernels


def test_every_kernel_compiles_for_sm_90():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for_hopper.py")
    run = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    compiled = [json.loads(line) for line in run.stdout.splitlines()]
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    assert {kernel["name"] for kernel in compiled} == set(re.findall(r"^def (_\w+_kernel)\(", source, re.MULTILINE))
    assert all(kernel["cubin"] > 0 and kernel["shared"] <= 227 * 1024 for kernel in compiled)
