"""A checkpoint in safetensors files."""

import re
from collections.abc import Iterable, Set
from contextlib import nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from dsa_runtime.config.layers import MlaSpec
from dsa_runtime.config.quantization import ADVICE
from dsa_runtime.errors import DsaError, blame
from dsa_runtime.weights.files import ONLY_SHARD, Source
from dsa_runtime.weights.formats import declared_formats, detect_format
from dsa_runtime.weights.formats.base import Region, Shape, StoredTensor, WeightFormat
from dsa_runtime.weights.formats.fp8 import BLOCK
from dsa_runtime.weights.formats.packed import PackedFormat
from dsa_runtime.weights.spelling import Part, published_parts

HEAD = "lm_head.weight"
ROPE_FREQUENCIES = "rotary_emb.inv_freq"  # which we derive
SHARED_WITH_MTP = "embed_tokens.weight", "shared_head.head.weight"  # DeepSeek-V3.2 stores copies in that layer
# Scales for quantizing activations and the KV cache, which we do otherwise or not at all, and a shape that we know.
UNREAD = (
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".output_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".weight_shape",
)
MTP_PLACE = "In the MTP layer, which spec=none does without"


class BadShard(DsaError):
    """A file is missing or cannot be read."""


class Header(NamedTuple):
    """Where a tensor is, and its shape."""

    path: Path
    saved_name: str  # of the file's tensor that holds it
    part: Part

    @property
    def shape(self) -> Shape:
        return self.part.shape


class Shards:
    """A folder's safetensors files. All headers are read at once, so a bad checkpoint is refused before it loads."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.stored: dict[str, Header] = {}  # the wanted tensors
        self.skipped: set[str] = set()
        self._file_types: dict[str, str] = {}
        self._file_shapes: dict[str, Shape] = {}
        self._formats: dict[str, WeightFormat] = {}
        self._mapped: tuple[Path, Any] | None = None
        self._in_layer = re.compile(rf"{re.escape(source.shapes.storage.prefix)}\.layers\.(\d+)\.(.*)")
        self._idle_indexers = _idle_indexers(source)
        self._read_headers()
        self._unused = set(self.stored)
        if source.shapes.storage.tied_head:
            self._skip_tied_head()

    def wants(self, name: str) -> bool:
        """False for what is knowingly skipped: vision, parts that do not run, and what we derive or share."""
        shapes = self.source.shapes
        if name.startswith(self._idle_indexers) or name.endswith(UNREAD):
            return False
        if match := self._in_layer.match(name):
            number = int(match[1])
            if shapes.leaves_out(number):
                return False
            if number in shapes.mtp_layers:
                return match[2] not in SHARED_WITH_MTP
        return not name.endswith(ROPE_FREQUENCIES) and not name.startswith(shapes.storage.skipped_prefixes)

    def notices(self) -> list[str]:
        """Lines for the start-up report, once the model has asked for its weights."""
        notices = []
        if packed := sorted({each.name for each in self._formats.values() if isinstance(each, PackedFormat)}):
            notices.append(f"{' and '.join(packed)}, with unquantized activations")
        if idle := [name for name in self.skipped if name.startswith(self._idle_indexers)]:
            notices.append(f"Skipped {_name_some(idle)}: by config.json, such a layer reuses an earlier selection.")
        return notices

    def format_of(self, name: str) -> WeightFormat:
        if name not in self._formats:
            self._formats[name] = detect_format(name, self._file_types, self._file_shapes, self.declared_formats)
        return self._formats[name]

    @cached_property
    def declared_formats(self) -> list[WeightFormat]:
        return declared_formats(self.source.shapes.storage)

    def require(self, name: str, shape: Shape) -> None:
        weight_format = self.format_of(name)
        values, *scales = weight_format.stored
        if name + values.suffix not in self.stored:
            missing = self._likeliest_values(name)
            raise DsaError(
                f"The tensor {missing} is missing from {self.source.name}. Check config.json and the shards."
            )
        for scale in scales:
            if name + scale.suffix not in self.stored:
                raise DsaError(
                    f"The tensor {name + scale.suffix} is missing, "
                    f"and the {weight_format.name} weight means nothing without it."
                )
        for tensor in weight_format.stored:
            full_name = name + tensor.suffix
            if (file_type := self._file_types[full_name]) not in tensor.file_types:
                if tensor is not values:
                    expected = " or ".join(tensor.file_types)
                    raise DsaError(f"{full_name} is {file_type}, but {weight_format.name} needs {expected} there.")
                with_scales = " with scales" if scales else ""
                raise DsaError(f"Unsupported quantization: {full_name} is {file_type}{with_scales}. {ADVICE}")
            self._require_shape(full_name, tensor, shape)
            self._unused.discard(full_name)

    def _likeliest_values(self, name: str) -> str:
        """What a missing weight's values would be called, going by the scales that are there."""
        for weight_format in self.declared_formats:
            values, *scales = weight_format.stored
            if all(name + scale.suffix in self.stored for scale in scales):
                return name + values.suffix
        return name

    def refuse_unused(self) -> None:
        if self._unused:
            raise DsaError(
                f"{self.source.name} holds {_name_some(self._unused)}, for which config.json has no place. "
                "Check that the two belong together."
            )

    def shard(self, name: str) -> Path:
        return self.stored[name + self.format_of(name).stored[0].suffix].path

    def read_weight(self, name: str, shape: Shape, region: Region = ()) -> list[Tensor]:
        return [
            self.read(name + tensor.suffix, tensor.shape(shape), tensor.region(region))
            for tensor in self.format_of(name).stored
        ]

    def read(self, name: str, shape: Shape, region: Region = ()) -> Tensor:
        """One tensor as it is stored. Only one shard is mapped at a time."""
        path, saved_name, part = self.stored[name]
        if self._mapped is None or self._mapped[0] != path:
            self._mapped = path, _open(path)
        file = self._mapped[1]
        if len(shape) > len(part.shape):  # a small scale, whose file leaves out an axis
            return self.read(name, part.shape).reshape(shape)[region]
        if not part.shape or (saved_name == name and not region):
            return file.get_tensor(saved_name)
        rows, *columns = region or [slice(0, part.shape[0])]
        saved_region = slice(part.first_row + rows.start, part.first_row + rows.stop), *columns
        if part.expert is None:
            return file.get_slice(saved_name)[saved_region]
        return file.get_slice(saved_name)[part.expert, *saved_region]

    def _read_headers(self) -> None:
        weight_map = self.source.weight_map() or {}
        self.skipped.update(name for name in weight_map if not self.wants(name))
        mtp_prefix = self.source.shapes.mtp_prefix
        model_files = {file for name, file in weight_map.items() if not name.startswith(mtp_prefix)}
        mtp_files = set(weight_map.values()) - model_files
        for path in self.source.shards(self.wants):
            with blame(MTP_PLACE) if path.name in mtp_files else nullcontext():
                file = _open(path)
            names = file.keys()
            for name in names:
                if self.wants(name):
                    self._add_header(path, name, file.get_slice(name))
                else:
                    self.skipped.add(name)

    def _add_header(self, path: Path, saved_name: str, view: Any) -> None:
        for part in published_parts(saved_name, tuple(view.get_shape())):
            if (other := self.stored.get(part.name)) is not None:
                raise DsaError(f"{part.name} is in both {other.path} and {path}. Remove the stale shard.")
            if part.first_row % BLOCK and view.get_dtype() == "F8_E4M3":
                raise DsaError(f"The parts of the tensor {saved_name} meet within an FP8 block. Save them apart.")
            self.stored[part.name] = Header(path, saved_name, part)
            self._file_types[part.name] = view.get_dtype()
            self._file_shapes[part.name] = part.shape

    def _skip_tied_head(self) -> None:
        """A checkpoint may store a tied head a second time."""
        embedding = self.source.shapes.storage.embedding_name
        if HEAD not in self.stored or embedding not in self.stored:
            return
        self._unused.remove(HEAD)
        if not torch.equal(self.read(HEAD, ()), self.read(embedding, ())):
            raise DsaError(f"config.json sets tie_word_embeddings, but {HEAD} differs from {embedding}. Unset it.")

    def _require_shape(self, name: str, tensor: StoredTensor, weight_shape: Shape) -> None:
        found = self.stored[name].shape
        if not tensor.accepts(found, weight_shape):
            expected = tensor.shape(weight_shape)
            raise DsaError(f"The tensor {name} has shape {list(found)}, but config.json implies {list(expected)}.")


def stores_mtp(source: Source) -> bool:
    """Whether the index or the headers have an MTP layer. A config.json can name one that the weights lack."""
    prefix = source.shapes.mtp_prefix
    if weight_map := source.weight_map():
        return any(name.startswith(prefix) for name in weight_map)
    for path in source.shards(lambda _: True):
        names = _open(path).keys()
        if any(name.startswith(prefix) for name in names):
            return True
    return False


def tensor_names(source: Source) -> Set[str]:
    """Those in the index, or in a local checkpoint's only file. No download changes them, so all ranks agree."""
    if weight_map := source.weight_map():
        return weight_map.keys()
    if source.folder is not None and source.hub_id is None:
        with suppress(BadShard):  # which is reported when the checkpoint is opened
            return set(_open(source.folder / ONLY_SHARD).keys())
    return frozenset()


def _open(path: Path) -> Any:
    if not path.is_file():
        raise BadShard(f"The shard {path} is missing. Download it again.")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise BadShard(f"The shard {path} is truncated or damaged ({error}). Download it again.") from error


def _idle_indexers(source: Source) -> tuple[str, ...]:
    """The prefixes of the indexers of layers that reuse a selection. Some checkpoints store weights for them."""
    attending = [layer for layer in source.shapes.layer_specs if isinstance(layer.attention, MlaSpec)]
    numbers = [layer.number for layer in attending if layer.indexer is None]
    return tuple(f"{source.shapes.storage.layer_name(number)}.self_attn.indexer." for number in numbers)


def _name_some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"the tensor {first} and {len(others)} more" if others else f"the tensor {first}"
