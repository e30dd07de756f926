"""The ops. Each has a contract, a plain torch reference and a tuned kernel. Only these four are public."""

from dsa_runtime.ops.exact_topk import topk
from dsa_runtime.ops.public.attend import attend
from dsa_runtime.ops.public.prologue import prologue
from dsa_runtime.ops.public.select import select

__all__ = ["attend", "prologue", "select", "topk"]
