"""The check of the launch-order contract, on made-up machine code."""

import pytest

from tests.kernels.machine_code import EARLY_READ, EARLY_START, EARLY_WRITE, NO_WAIT, launch_order_faults


def faults_of(program, listed_as):
    """`program` has its instructions between semicolons. They lie 0x10 bytes apart."""
    lines = (f"/*{16 * index:04x}*/ {instruction} ;" for index, instruction in enumerate(program.split("; ")))
    return launch_order_faults("code for sm_90 Function : some_kernel\n" + "\n".join(lines), "some_kernel", listed_as)


@pytest.mark.parametrize(
    ("program", "faults"),
    [
        ("LDS R0; STS R0; ACQBULK; PREEXIT; LDG.E R0; STG.E R0; EXIT", []),
        ("PREEXIT; EXIT", [NO_WAIT]),
        ("STG.E R0; ACQBULK; EXIT", [EARLY_WRITE]),
        ("REDG.E.ADD R0; ACQBULK; EXIT", [EARLY_WRITE]),
        ("LDG.E.128 R0; ACQBULK; EXIT", [EARLY_READ]),
        ("LD.E R0; ACQBULK; EXIT", [EARLY_READ]),
        ("UBLKCP.S.G [UR4], [UR6], UR8; ACQBULK; EXIT", [EARLY_READ]),
        ("PREEXIT; ACQBULK; EXIT", [EARLY_START]),
        ("@P0 BRA 0x20; ACQBULK; STG.E R0; EXIT", [EARLY_WRITE]),
        ("@P0 ACQBULK; STG.E R0; EXIT", [EARLY_WRITE]),
        ("BRA 0x30; STG.E R0; EXIT; ACQBULK; BRA 0x10", []),
        ("BRA.DIV UR4, 0x30; STG.E R0; EXIT; ACQBULK; EXIT", [EARLY_WRITE]),
    ],
)
def test_a_kernel_that_the_contract_does_not_list(program, faults):
    assert faults_of(program, "new.cu") == faults


def test_a_listed_kernel_may_read_early_but_not_write():
    assert faults_of("LDG.E R0; STG.E R0; ACQBULK; EXIT", "norm.cu") == [EARLY_WRITE]
