"""This folder lists all that release 0.1.0 promised in its manual, and tries it through the public interface alone.

Its lists only grow. A failure here means that a change breaks existing users.
"""

import json
import subprocess
import sys
from contextlib import contextmanager

import pytest

SMALL = ["device=cpu", "scheduler.max_requests=2", "cache.tokens=1024"]
MESSAGES = [{"role": "user", "content": "import"}]
OUTPUT_FIELDS = "text token_ids finish_reason logprobs top_logprobs prompt_logprobs cached_tokens rounds"


def missing(names, found):
    return [name for name in names.split() if name not in found]


JSON_KEYS = {
    "plan": """checkpoint_bytes bytes_per_rank estimates available_bytes bytes_per_token max_tokens context
    concurrent_requests fits shortfall_bytes remedies""",
    "profile": "clock stages total_us step_us kernels graph_launches other_launches streams memory",
    "ab": "verdict reasons difference rollback gates speed prompts trials",
    "doctor": "verdict reasons checks versions",
}
TINY_AB = ["ab=quick", "ab.pairs=2", "ab.prompts=2", "ab.new_tokens=4", "ab.long_context=64", "ab.concurrency=2"]


@pytest.fixture
def run_tool(run_json, tmp_path):
    """Checks what all four tools promise. Gives the exit code, the object, and the other files' text by name."""

    def run(command, *arguments):
        code, result = run_json(command, *arguments, "--out", tmp_path / "out")
        assert missing(f"format command overrides {JSON_KEYS[command]}", result) == []
        files = {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}
        assert json.loads(files.pop(f"{command}.json")) == result and result["command"] == command
        return code, result, files

    return run


@contextmanager
def process(*arguments, **options):
    command = [sys.executable, "-m", "dsa_runtime", *arguments]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options) as child:
        try:
            yield child
        finally:
            child.kill()
