import json
import os
import re
import subprocess
import sys
from pathlib import Path

from dsa_runtime import kernels
from tests.kernels.machine_code import launch_order_faults

# Where two wgmma operands with different swizzles share an address, ptxas 12.8 can build the second descriptor from a
# register that it never wrote. Both halves of a 64-bit sum then read the same register, which no right code does.
LOST_DESCRIPTOR = re.compile(
    r"UIADD3 UR\d+, (UP\d), (UR\d+), 0x\w+, URZ(?:(?!\w \2,|, \1,).){0,2000}UIADD3\.X UR\d+, \2, -?0x\w{8}, URZ, \1",
    re.DOTALL,
)


def test_the_pattern_finds_a_lost_descriptor():
    low, high = "UIADD3 UR10, UP0, UR6, 0x40, URZ ;\n", "UIADD3.X UR11, UR6, -0x7fffffe0, URZ, UP0, !UPT ;"
    assert LOST_DESCRIPTOR.search(low + "UIADD3.64 UR8, UR16, 0x7e, URZ ;\n" + high)
    assert not LOST_DESCRIPTOR.search(low + "UMOV UR6, URZ ;\n" + high)


def test_every_kernel_compiles_for_sm_90_and_waits_in_time():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for_hopper"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    compiled = [json.loads(line) for line in run.stdout.splitlines()]
    source = "".join(path.read_text() for path in Path(kernels.__file__).parent.glob("*.py"))
    assert {kernel["name"] for kernel in compiled} == set(re.findall(r"^def (_\w+_kernel)\(", source, re.MULTILINE))
    assert any("GMMA" in kernel["sass"] for kernel in compiled)
    for kernel in compiled:
        assert kernel["shared"] <= 227 * 1024, kernel["name"]
        assert not LOST_DESCRIPTOR.search(kernel["sass"]), kernel["name"]
        assert not launch_order_faults(kernel["sass"], kernel["name"], kernel["name"]), kernel["name"]
    for sass in (kernel["sass"] for kernel in compiled if kernel["name"] == "_packed_gemm_kernel"):
        assert re.search(r"HGMMA\S* R\d+, R\d+, gdesc", sass), "the weights should come from registers"
        assert "LDSM" not in sass[: sass.rindex("HGMMA")], "and not through shared memory"
        assert "STL" not in sass, "registers spill"
