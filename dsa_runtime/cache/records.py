"""The form in which a cache leaves the device. It is the same for every layout of ranks.

A *record* holds all that the whole model keeps in one unit of a component: a page of every layer, a page of every
sliding window, or a snapshot of every recurrent state. It is a row of 4-byte words, divided into *sections*. A rank
has the whole of a section, or none of it, or some of its heads, which lie side by side.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.cache.states import State
from dsa_runtime.config.shapes import Shapes

WORD = torch.int32


@dataclass(frozen=True)
class Section:
    """What a rank has of one section. In a record, all of one head's words come before the next head's."""

    name: str
    views: list[Tensor]  # of the caches themselves: [units, heads, rows, words]

    @property
    def heads(self) -> int:
        return self.views[0].shape[1]

    @cached_property
    def head_words(self) -> int:
        return sum(view.shape[2] * view.shape[3] for view in self.views)

    @property
    def words(self) -> int:
        return self.heads * self.head_words


def sections_of(cache: KvCache, shapes: Shapes) -> dict[str, list[Section]]:
    """A cache's sections, by component. `shapes` are those for which it was allocated."""
    full = []
    for layer, latent in cache.latent.items():
        views = [_whole(latent)]
        if layer in cache.index:
            views.append(_whole(cache.index[layer]))
        full.append(Section(f"layer {layer}", views))

    window = []
    if shapes.drafter is not None:
        heads = shapes.drafter.key_heads
        dim = shapes.drafter.dim
        full.append(Section("drafter", [_by_head(pages, heads, dim) for pages in cache.draft.values()]))
        window.append(Section("drafter", [_by_head(pages, heads, dim) for pages in cache.sliding_draft.values()]))

    recurrent = []
    for recurrence in cache.recurrent.values():
        _, heads, _, dim = recurrence.state.snapshots.shape
        recurrent += [tensor.flatten(2).unsqueeze(2).view(WORD) for tensor in _saved(recurrence.state)]
        recurrent.append(_by_head(recurrence.history.snapshots, heads, dim))
    open_pools = [_whole(pool.snapshots) for pool in cache.open_pools.values()]
    state = [Section("recurrent", recurrent), Section("open pools", open_pools)]

    by_component = {"full": full, "window": window, "state": state}
    return {name: [section for section in sections if section.views] for name, sections in by_component.items()}


def _whole(tensor: Tensor) -> Tensor:
    """The view of a cache that is not divided by heads."""
    return tensor.flatten(1).view(WORD)[:, None, None]


def _by_head(tensor: Tensor, heads: int, dim: int) -> Tensor:
    """The view of a cache whose units are rows of all heads' values."""
    return tensor.view(len(tensor), -1, heads, dim).view(WORD).transpose(1, 2)


def _saved(state: State) -> list[Tensor]:
    return [state.snapshots] if state.scales is None else [state.snapshots, state.scales]


class Placed(NamedTuple):
    """A rank's part of a section, and the word of a record at which it begins."""

    section: Section
    start: int


def place(own: Iterable[Section], whole: Sequence[Section], tensor_rank: int, tensor_ranks: int) -> list[Placed]:
    """Where a rank's sections lie in a record that has the sections of the `whole` model."""
    by_name = {}
    start = 0
    for section in whole:
        by_name[section.name] = Placed(section, start)
        start += section.words

    placed = []
    for section in own:
        whole_section, start = by_name[section.name]
        first_head = tensor_rank * whole_section.heads // tensor_ranks  # with few heads, neighbouring ranks share one
        placed.append(Placed(section, start + first_head * section.head_words))
    return placed


class Run(NamedTuple):
    """Words that follow each other both in a staged row and in a record."""

    staged: slice
    record: slice


class Packer:
    """Moves some sections of units between the caches and *staged* rows, which hold these sections side by side."""

    def __init__(self, placed: Sequence[Placed]) -> None:
        self.sections = [section for section, _ in placed]
        self.words = 0  # of a staged row
        self.runs: list[Run] = []
        for section, start in placed:
            staged = slice(self.words, self.words + section.words)
            record = slice(start, start + section.words)
            if self.runs and self.runs[-1].record.stop == start:
                before = self.runs.pop()
                staged = slice(before.staged.start, staged.stop)
                record = slice(before.record.start, record.stop)
            self.runs.append(Run(staged, record))
            self.words += section.words

    def pack(self, units: Tensor, staged: Tensor) -> None:
        for view, part in self._pairs(staged):
            torch.index_select(view, 0, units, out=part)

    def unpack(self, staged: Tensor, units: Tensor) -> None:
        for view, part in self._pairs(staged):
            view.index_copy_(0, units, part)

    def _pairs(self, staged: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each view of the caches, with the part of the staged rows that belongs to it, in the same shape."""
        by_section = staged.split([section.words for section in self.sections], dim=1)
        for section, words in zip(self.sections, by_section, strict=True):
            by_head = words.unflatten(1, (section.heads, -1))
            parts = by_head.split([view.shape[2] * view.shape[3] for view in section.views], dim=2)
            for view, part in zip(section.views, parts, strict=True):
                yield view, part.unflatten(2, view.shape[2:])
