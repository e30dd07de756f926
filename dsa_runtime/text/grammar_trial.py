"""Compiles a grammar on trial, in a process of its own.

llguidance recurses once for each link in a chain of references, so a long chain overflows its stack and takes the whole
process with it. Nor can its compiler be interrupted. The child runs this file, which imports nothing of the engine.
"""

import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher

STACK_BYTES = 2**20  # less than any thread has, so what passes the trial is safe on one


def trial_error(source: str, seconds: float) -> str:
    """Why llguidance cannot compile a grammar, or "" if it can. It raises TimeoutError after `seconds`."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", __file__], input=source.encode(), capture_output=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if child.returncode < 0:
        return "it is too deeply nested or too large to compile"
    child.check_returncode()
    return child.stdout.decode()


def _compile_standard_input() -> None:
    error = LLMatcher.validate_grammar(sys.stdin.buffer.read().decode())
    sys.stdout.buffer.write(error.encode())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_compile_standard_input).start()
