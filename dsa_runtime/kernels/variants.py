"""How many variants of our kernels this process has compiled, or loaded from a compiler's cache on disk."""

from dsa_runtime.kernels.hopper.nvrtc import compile_kernel
from dsa_runtime.kernels.launch import launched_variants


def count_variants() -> int:
    return len(launched_variants) + compile_kernel.cache_info().currsize
