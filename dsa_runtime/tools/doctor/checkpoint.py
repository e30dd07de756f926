"""Checks that read the checkpoint, and need no room for the model."""

from collections.abc import Mapping

import torch
from tqdm import tqdm

from dsa_runtime.memory.layout import FP8
from dsa_runtime.models.parts import Variant
from dsa_runtime.runner.memory_plan import dry_run, inventory
from dsa_runtime.tools.doctor.check import Failed
from dsa_runtime.weights.checkpoint import joined, open_folders
from dsa_runtime.weights.lora import Update, refuse_unfit
from dsa_runtime.weights.source import Source


def tensors(source: Source, variant: Variant) -> str:
    checkpoint = joined(folders := open_folders(source))
    dry_run(source.shapes, checkpoint, torch.bfloat16, variant, 1)
    checkpoint.refuse_unused()
    consumed, skipped = sum(len(own.stored) for own in folders), sum(len(own.skipped) for own in folders)
    return f"{consumed:,} consumed" + f"; {skipped:,} skipped, of parts that do not run or as copies" * bool(skipped)


def finite_weights(source: Source) -> str:
    """Also of the experts that no short run would reach."""
    found, bad = [(shards, name) for shards in open_folders(source) for name in shards.stored], []
    for shards, name in tqdm(found, "Reading weights", unit="tensor", leave=False, delay=2):
        values = shards.read(name, shards.stored[name].shape)
        # e4m3 has no infinity, and one NaN of each sign.
        if (values.view(torch.uint8) & 0x7F == 0x7F).any() if values.dtype == FP8 else not values.isfinite().all():
            bad.append(name)
    if bad:
        raise Failed(f"NaN or infinity in {bad[0]}" + f" and {len(bad) - 1} more" * bool(bad[1:]))
    return f"in all {len(found):,} tensors"


def adapter(updates: Mapping[str, Update], source: Source, variant: Variant) -> str:
    refuse_unfit(updates, inventory(source.shapes, variant).required)
    for a, b, _, module in updates.values():
        if not (a.isfinite().all() and b.isfinite().all()):
            raise Failed(f"NaN or infinity in {module}")
    return f"it changes {len(updates):,} matrices"
