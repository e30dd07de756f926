"""Checks that read the checkpoint, and need no room for the model."""

import torch
from tqdm import tqdm

from dsa_runtime.engine.capacity import dry_run
from dsa_runtime.memory.layout import FP8
from dsa_runtime.models.checkpoint import Shards
from dsa_runtime.models.parts import Variant
from dsa_runtime.models.source import Source
from dsa_runtime.tools.doctor.check import Failed


def tensors(source: Source, variant: Variant) -> str:
    shards = Shards(source)
    dry_run(source.shapes, shards, torch.bfloat16, variant, 1)
    shards.refuse_unused()
    skipped = f"; {len(shards.skipped):,} skipped, of layers that do not run or as copies" * bool(shards.skipped)
    return f"{len(shards.stored):,} consumed{skipped}"


def finite_weights(source: Source) -> str:
    """Also of the experts that no short run would reach."""
    shards, bad = Shards(source), []
    for name, stored in tqdm(shards.stored.items(), "Reading weights", unit="tensor", leave=False, delay=2):
        values = shards.read(name, stored.shape)
        # e4m3 has no infinity, and one NaN of each sign.
        if (values.view(torch.uint8) & 0x7F == 0x7F).any() if values.dtype == FP8 else not values.isfinite().all():
            bad.append(name)
    if bad:
        raise Failed(f"NaN or infinity in {bad[0]}" + f" and {len(bad) - 1} more" * bool(bad[1:]))
    return f"in all {len(shards.stored):,} tensors"
