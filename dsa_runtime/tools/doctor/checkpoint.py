"""Checks that read the checkpoint, and need no room for the model."""

from collections.abc import Mapping

import torch
from tqdm import tqdm

from dsa_runtime.memory.layout import FP8
from dsa_runtime.models.parts import Variant
from dsa_runtime.runner.memory_plan import dry_run, inventory
from dsa_runtime.tools.doctor.check import Failed
from dsa_runtime.weights.checkpoint import joined, open_folders
from dsa_runtime.weights.files import Source
from dsa_runtime.weights.lora import Update, refuse_unfit


def tensors(source: Source, variant: Variant) -> str:
    """Check that the checkpoint has just the tensors that the model asks for."""
    folders = open_folders(source)
    checkpoint = joined(folders)
    dry_run(source.shapes, checkpoint, torch.bfloat16, variant, 1)
    checkpoint.refuse_unused()
    detail = f"{sum(len(folder.stored) for folder in folders):,} consumed"
    if skipped := sum(len(folder.skipped) for folder in folders):
        detail += f"; {skipped:,} skipped, of parts that do not run or as copies"
    return detail


def finite_weights(source: Source) -> str:
    """Read every tensor, also those of experts that no short run would reach."""
    found = [(shards, name) for shards in open_folders(source) for name in shards.stored]
    bad = []
    for shards, name in tqdm(found, "Reading weights", unit="tensor", leave=False, delay=2):
        if not _is_finite(shards.read(name, shards.stored[name].shape)):
            bad.append(name)
    if bad:
        others = f" and {len(bad) - 1} more" if len(bad) > 1 else ""
        raise Failed(f"NaN or infinity in {bad[0]}{others}")
    return f"in all {len(found):,} tensors"


def _is_finite(values: torch.Tensor) -> bool:
    if values.dtype == FP8:  # e4m3 has no infinity, and one NaN of each sign
        return not (values.view(torch.uint8) & 0x7F == 0x7F).any()
    return bool(values.isfinite().all())


def adapter(updates: Mapping[str, Update], source: Source, variant: Variant) -> str:
    refuse_unfit(updates, inventory(source.shapes, variant).weights)
    for a, b, _, module in updates.values():
        if not (a.isfinite().all() and b.isfinite().all()):
            raise Failed(f"NaN or infinity in {module}")
    return f"it changes {len(updates):,} matrices"
