"""CUDA graphs, streams and NVTX ranges."""
