"""Checkpoints and the layers of a DSA decoder."""
