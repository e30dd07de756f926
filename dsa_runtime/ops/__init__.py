"""The ops. Each has a contract, a plain torch reference and a tuned kernel. Only these four are public."""

from dsa_runtime.ops.exact_topk import topk
from dsa_runtime.ops.public import attend, prologue, select

__all__ = ["attend", "prologue", "select", "topk"]
