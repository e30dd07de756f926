"""Another engine can use the public ops without installing what only our engine needs."""

import subprocess
import sys

BLOCKED = "hydra omegaconf yaml safetensors tokenizers transformers huggingface_hub fla pydantic msgspec fastapi"
SCRIPT = """
import sys

for name in sys.argv[1:]:
    sys.modules[name] = None  # importing it now fails

import torch
from dsa_runtime import ops

bf16, int32 = torch.bfloat16, torch.int32
rows, index_cache = torch.arange(4), torch.zeros(2, 64 * 132, dtype=torch.uint8)
x, weight = torch.randn(4, 128, dtype=bf16), torch.randn(8 * 128, 128, dtype=bf16)
queries, gates = ops.prologue(
    x, weight[:136], torch.ones(128), torch.zeros(128), x, None, weight, None, torch.ones(4, 64), rows, 64 + rows,
    index_cache,
)
slots = ops.select(queries, gates, index_cache, torch.ones(1, 1, dtype=int32), 0 * rows, rows + 1, k=2)
q = torch.randn(4, 8, 576, dtype=bf16)
out = ops.attend(q[..., :512], q[..., 512:], torch.ones(128, 576, dtype=bf16), slots, 1.0)
assert (out == 1).all()
assert ops.topk(torch.tensor([[1.0, 3.0, 2.0]]), torch.tensor([3], dtype=int32), 2).tolist() == [[1, 2]]
print(*sorted({name.split(".")[1] for name in sys.modules if name.startswith("dsa_runtime.")}))
"""


def test_the_public_ops_need_none_of_the_engines_libraries():
    run = subprocess.run([sys.executable, "-c", SCRIPT, *BLOCKED.split()], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
    assert run.stdout.split() == ["errors", "graphs", "kernels", "memory", "ops"]
