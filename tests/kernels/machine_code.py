"""Checks a part of the launch-order contract of docs/kernels.md against a kernel's machine code for sm_90."""

import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import triton

CONTRACT = Path(__file__).parents[2] / "docs/kernels.md"

INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+ )?([\w.]+)([^;]*);")
INSTRUCTION_BYTES = 16
WAIT = "ACQBULK"  # PTX's griddepcontrol.wait
START_NEXT = "PREEXIT"  # PTX's griddepcontrol.launch_dependents
READ = re.compile(r"(LD|LDG|LDGSTS|UTMALDG|UBLKCP\.S\.G)\b")
WRITE = re.compile(r"(ST|STG|ATOM|ATOMG|RED|REDG|UTMASTG|UTMAREDG|UBLKRED|UBLKCP\.G)\b")

# Opposite conditions guard this kernel's two waits. Following both sides of each would find a path that skips them.
WAITS_IN_EITHER_OF_TWO_PLACES = {"topk.cu"}
MAY_START_THE_NEXT_AT_ONCE = {"fused_values.cu", "bf16_values.cu"}

NO_WAIT = "it never waits"
EARLY_WRITE = "it can write before it waits"
EARLY_READ = "it can read before it waits, and the contract does not list it"
EARLY_START = "it can start the next kernel before it waits"


class Instruction(NamedTuple):
    is_conditional: bool
    opcode: str
    operands: list[str]


def disassemble(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def instructions_of(sass, name):
    """A function's instructions, by their addresses."""
    [function] = (text for text in sass.split("Function : ") if text.split(maxsplit=1)[0] == name)
    return {
        int(address, 16): Instruction(bool(predicate), opcode, operands.split())
        for address, predicate, opcode, operands in INSTRUCTION.findall(function)
    }


def successors(address, instruction):
    following = [address + INSTRUCTION_BYTES]
    kind = instruction.opcode.split(".")[0]
    assert kind not in ("BRX", "JMX"), "the targets of an indirect branch are unknown"
    if kind in (WAIT, "EXIT", "RET", "BPT"):
        return following if instruction.is_conditional else []
    if kind not in ("BRA", "CALL"):
        return following
    *conditions, target = instruction.operands
    if kind == "BRA" and not conditions and not instruction.is_conditional:
        return [int(target, 16)]
    return [int(target, 16), *following]


def opcodes_before_waiting(instructions):
    """The opcodes on any path from the kernel's start to its first wait. Both sides of every branch count."""
    reached = set()
    pending = [0]
    while pending:
        address = pending.pop()
        if address not in reached:
            reached.add(address)
            pending += successors(address, instructions[address])
    return {instructions[address].opcode for address in reached}


def opcodes_above_the_last_wait(instructions):
    opcodes = [instruction.opcode for instruction in instructions.values()]
    last_wait = max(index for index, opcode in enumerate(opcodes) if opcode == WAIT)
    return set(opcodes[: last_wait + 1])


@cache
def allowed_to_read_early():
    """The kernels that the contract's tables list."""
    section = CONTRACT.read_text().split("## The launch-order contract")[1].split("\n## ")[0]
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
    return set(re.findall(r"`(\w+\.cu|_\w+_kernel)`", first_cells))


def launch_order_faults(sass, function, listed_as):
    """How a kernel breaks the launch-order contract. `listed_as` is its name in the contract's tables."""
    instructions = instructions_of(sass, function)
    waits = sum(instruction.opcode == WAIT for instruction in instructions.values())
    if waits == 0:
        return [NO_WAIT]
    faults = []
    early = opcodes_before_waiting(instructions)
    if START_NEXT in early and listed_as not in MAY_START_THE_NEXT_AT_ONCE:
        faults.append(EARLY_START)
    if listed_as in WAITS_IN_EITHER_OF_TWO_PLACES and waits == 2:
        early = opcodes_above_the_last_wait(instructions)
    if any(map(WRITE.match, early)):
        faults.append(EARLY_WRITE)
    if any(map(READ.match, early)) and listed_as not in allowed_to_read_early():
        faults.append(EARLY_READ)
    return faults
