"""CUDA C++ kernels for sm_90, compiled on first use by NVRTC. Other GPUs and shapes run the Triton kernels."""
