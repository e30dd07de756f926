"""The tuned kernels: Triton's here, and CUDA C++ in `hopper`. docs/kernels.md introduces them.

Each launcher's contract is the docstring of the op of the same name in `ops`.
"""
