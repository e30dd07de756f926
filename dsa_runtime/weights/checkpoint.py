"""Where tensors come from: safetensors shards, or a generator that imitates them."""

import re
import zlib
from collections.abc import Iterable
from contextlib import nullcontext
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dsa_runtime.config.shapes import Shapes
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.memory.layout import FP8
from dsa_runtime.weights.source import Source

SCALE = "_scale_inv"  # follows an FP8 weight's name; despite the name, the scale multiplies
SHARED_WITH_MTP = ("embed_tokens.weight", "shared_head.head.weight")  # V3.2 stores copies in that layer
HEAD, VISION = "lm_head.weight", "model.visual."
MTP_PLACE = "In the MTP layer, which spec=none does without"
DRAFTER = "dspark."  # before the names of a DSpark drafter's tensors, which have their own folder
FP8_ENDINGS = ("_proj.weight", "_mqa.weight", "wq_b.weight", "wk.weight")
FLOATS = ("F64", "F32", "BF16", "F16")
Part = tuple[slice, ...]


class BadShard(DsaError):
    pass


class Checkpoint(Protocol):
    def is_fp8(self, name: str) -> bool: ...

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Raise unless the tensor is there with this shape."""

    def refuse_unused(self) -> None:
        """Raise if a tensor was neither required nor knowingly skipped."""

    def shard(self, name: str) -> Path: ...

    def read(self, name: str, shape: tuple[int, ...], part: Part = ()) -> Tensor: ...


class Stored(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]


def _open(path: Path) -> Any:
    if not path.is_file():
        raise BadShard(f"The shard {path} is missing. Download it again.")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise BadShard(f"The shard {path} is truncated or damaged ({error}). Download it again.") from error


def _mtp_prefix(source: Source) -> str:
    return f"{source.shapes.prefix}.layers.{source.shapes.mtp_layers.start}."


def stores_mtp(source: Source) -> bool:
    """From the index or the headers: a config.json can name an MTP layer that the weights lack."""
    names = source.weight_map() or (name for path in source.shards(lambda _: True) for name in _open(path).keys())  # noqa: SIM118
    return any(name.startswith(_mtp_prefix(source)) for name in names)


class Shards:
    """Reads every header at once, so that a bad checkpoint is refused before any weight loads."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.stored: dict[str, Stored] = {}
        self.current: tuple[Path, Any] | None = None
        files, prefix = source.weight_map() or {}, _mtp_prefix(source)
        self.skipped = set(filterfalse(self._wanted, files))
        mtp_only = {*files.values()} - {file for name, file in files.items() if not name.startswith(prefix)}
        for path in source.shards(self._wanted):
            with blame(MTP_PLACE) if path.name in mtp_only else nullcontext():
                file = _open(path)
            self.skipped.update(filterfalse(self._wanted, file.keys()))
            for name in filter(self._wanted, file.keys()):
                if name in self.stored:
                    raise DsaError(f"{name} is in both {self.stored[name].path} and {path}. Remove the stale shard.")
                view = file.get_slice(name)
                self.stored[name] = Stored(path, view.get_dtype(), tuple(view.get_shape()))
        self.unused = set(self.stored)
        embedding = f"{source.shapes.prefix}.embed_tokens.weight"
        if source.shapes.tied_head and {HEAD, embedding} <= self.unused:
            self.unused.remove(HEAD)
            if not torch.equal(self.read(HEAD, ()), self.read(embedding, ())):
                raise DsaError(f"config.json sets tie_word_embeddings, but {HEAD} differs from {embedding}. Unset it.")

    def _wanted(self, name: str) -> bool:
        """False for what is knowingly skipped: vision, layers that do not run, and what we derive or share."""
        shapes, layer = self.source.shapes, re.match(rf"{self.source.shapes.prefix}\.layers\.(\d+)\.(.*)", name)
        if layer and shapes.layers <= int(layer[1]) < shapes.mtp_layers.stop:
            return int(layer[1]) in shapes.cached_layers and layer[2] not in SHARED_WITH_MTP
        return not name.endswith("rotary_emb.inv_freq") and not (shapes.kda and name.startswith(VISION))

    def is_fp8(self, name: str) -> bool:
        return name + SCALE in self.stored

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        if (stored := self.stored.get(name)) is None:
            raise DsaError(f"The tensor {name} is missing from {self.source.name}. Check config.json and the shards.")
        if stored.dtype == "F8_E4M3" and not self.is_fp8(name):
            raise DsaError(f"The tensor {name + SCALE} is missing, and the FP8 weight means nothing without it.")
        if stored.dtype not in (("F8_E4M3",) if self.is_fp8(name) else FLOATS):
            raise DsaError(
                f"Unsupported quantization: {name} is {stored.dtype}{' with scales' * self.is_fp8(name)}. "
                "Use a checkpoint in BF16, or in FP8 (e4m3) with 128 x 128 block scales."
            )
        if stored.shape != shape:
            raise DsaError(f"The tensor {name} has shape {list(stored.shape)}, but config.json implies {list(shape)}.")
        self.unused.discard(name)

    def refuse_unused(self) -> None:
        if self.unused:
            raise DsaError(
                f"{self.source.name} holds {_some(self.unused)}, for which config.json has no place. "
                "Check that the two belong together."
            )

    def shard(self, name: str) -> Path:
        return self.stored[name].path

    def read(self, name: str, shape: tuple[int, ...], part: Part = ()) -> Tensor:
        path = self.stored[name].path
        if self.current is None or self.current[0] != path:  # only one shard is mapped at a time
            self.current = path, _open(path)
        return self.current[1].get_slice(name)[part] if part else self.current[1].get_tensor(name)


class _DrafterShards(Shards):
    def _wanted(self, name: str) -> bool:
        """Some drafters store copies of the model's embedding and head."""
        return name not in ("embed_tokens.weight", HEAD) and not name.endswith("rotary_emb.inv_freq")


class _WithDrafter:
    def __init__(self, model: Checkpoint, drafter: Checkpoint) -> None:
        self.model, self.drafter = model, drafter

    def _find(self, name: str) -> tuple[Checkpoint, str]:
        return self.drafter if name.startswith(DRAFTER) else self.model, name.removeprefix(DRAFTER)

    def is_fp8(self, name: str) -> bool:
        owner, own = self._find(name)
        return owner.is_fp8(own)

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        owner, own = self._find(name)
        with blame("In the drafter") if owner is self.drafter else nullcontext():
            owner.require(own, shape)

    def refuse_unused(self) -> None:
        self.model.refuse_unused()
        self.drafter.refuse_unused()

    def shard(self, name: str) -> Path:
        owner, own = self._find(name)
        return owner.shard(own)

    def read(self, name: str, shape: tuple[int, ...], part: Part = ()) -> Tensor:
        owner, own = self._find(name)
        return owner.read(own, shape, part)


def open_folders(source: Source) -> list[Shards]:
    """The model's, and then any drafter's."""
    return [Shards(source), *([] if source.drafter is None else [_DrafterShards(source.drafter)])]


def shard_paths(folders: list[Shards]) -> list[Path]:
    """The files that hold a wanted tensor, whichever rank wants it."""
    return sorted({stored.path for folder in folders for stored in folder.stored.values()})


def joined(folders: list[Shards]) -> Checkpoint:
    return folders[0] if len(folders) == 1 else _WithDrafter(*folders)


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"the tensor {first}" + (f" and {len(others)} more" if others else "")


class RandomTensors:
    """True shapes and types, with values that keep activations near unit size. A name always gives the same tensor."""

    def __init__(self, shapes: Shapes, device: torch.device) -> None:
        self.fp8, self.device = shapes.fp8, device
        self.required: dict[str, tuple[int, ...]] = {}
        plain = map(re.escape, (DRAFTER, *shapes.storage.unquantized_modules))
        self._plain = re.compile("|".join(plain))

    def is_fp8(self, name: str) -> bool:
        return self.fp8 and name.endswith(FP8_ENDINGS) and (".experts." in name or not self._plain.search(name))

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Every tensor exists."""
        self.required[name] = shape

    def refuse_unused(self) -> None:
        """Only required tensors are ever made."""

    def shard(self, name: str) -> Path:
        return Path("random")

    def read(self, name: str, shape: tuple[int, ...], part: Part = ()) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self.device)[part]
        if name.endswith(SCALE):
            return (1 + noise / 8) / 64 * (128 * shape[1]) ** -0.5
        if self.is_fp8(name):
            return noise.mul_(64).clamp_(-448, 448).to(FP8)
        if len(shape) == 1:
            return noise / 100 if name.endswith("bias") else 1 + noise / 10
        return noise if "embed_tokens" in name else noise.mul_(shape[-1] ** -0.5)
