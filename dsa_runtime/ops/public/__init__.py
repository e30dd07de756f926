"""The three DSA stages for other engines: checked, and taking caches in the shapes that those engines give them.

They run the engine's own kernels on a GPU and its references on a CPU. docs/ops.md has the contracts in full.
"""
