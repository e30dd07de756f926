"""Tuned Triton kernels. The contract of each launcher stands on the op of the same name in `ops`."""
