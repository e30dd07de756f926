"""The ops. Each has a contract, a plain torch reference and a tuned kernel. Only `topk` is public."""

from dsa_runtime.ops.exact_topk import topk

__all__ = ["topk"]
