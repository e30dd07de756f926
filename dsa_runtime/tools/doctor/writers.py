"""The sentinel probe: a NaN row aimed at the reserved slot 0 must be dropped, and a finite one must reach slot 2."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.allocation import CacheAllocator, CacheSizes
from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.cache.transfer import Transfer
from dsa_runtime.kernels.window import plane_directory
from dsa_runtime.memory.layout import FP8, index_page, index_parts, latent_page, latent_parts
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import PAGE, RESERVED_SLOT, MoveKind
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.indexer import Indexer
from dsa_runtime.ops.attention import store_latent
from dsa_runtime.ops.indexer import prologue, prologue_keys, store_index
from dsa_runtime.ops.pooled import pooled_keys, pooled_prologue, store_pooled
from dsa_runtime.ops.registry import Op, packets
from dsa_runtime.ops.rowwise import dequantize, quantize
from dsa_runtime.ops.window import move_rows
from dsa_runtime.tools.doctor.check import Failed, NotRun
from dsa_runtime.tools.driver import Driver

CONTROL_SLOT, PAGES = 2, 3
WRITTEN = {"cache", "planes", "full"}  # the names under which ops take the caches


def attentions(driver: Driver) -> Iterator[Attention]:
    return (module for module in driver.core.runner.model.modules() if isinstance(module, Attention))


def latents(cache: Tensor, rope: int) -> Tensor:
    """Float32, by slot."""
    values, scales, rotated = latent_parts(cache, rope)
    return torch.cat([dequantize(values, scales), rotated.float()], dim=1)


def index_keys(cache: Tensor, pool: int = 1) -> Tensor:
    """Float32, by slot, or by pool of slots."""
    keys, scales = index_parts(cache, PAGE // pool)
    return (keys.float() if scales is None else keys.float() * scales[..., None]).flatten(0, 1)


def small_cache(driver: Driver, layer: int) -> KvCache:
    """A few pages and one request's state for one layer, in zeros."""
    config = driver.core.config
    sizes = CacheSizes(pages=PAGES - 1, requests=1)
    types = replace(config.execution.cache_types, int8_snapshots=False)
    allocator = CacheAllocator(Ledger(config.execution.device), types, sizes, driver.core.runner.kv_cache.scratch)
    [spec] = (spec for spec in config.share.running_layers if spec.number == layer)
    kv_cache = allocator.allocate((layer, cache) for cache in spec.caches)
    for tensor in (*kv_cache.paged(), *(state.live for state in kv_cache.states())):
        tensor.zero_()
    return kv_cache


def rows_for(positions: list[int], slots: list[int], device: torch.device) -> Batch:
    """Of one request, on pages 0 and 1."""
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    zeros, starts = ints([0] * len(slots)), ints([0, len(slots)])
    return Batch(zeros, ints(positions), zeros, ints(slots), zeros, None, starts, ints([[0, 1]]), 2 * PAGE, len(slots))


def _judge(writer: str, found: Tensor, expected: range = range(CONTROL_SLOT, CONTROL_SLOT + 1)) -> None:
    """`found` is by slot, and was all zeros."""
    changed = (found != 0).any(1).nonzero().flatten().tolist()
    if RESERVED_SLOT in changed and RESERVED_SLOT not in expected:
        raise Failed(f"{writer} writes the reserved slot {RESERVED_SLOT}")
    if changed != list(expected) or not found.isfinite().all():
        raise Failed(
            f"{writer} should write finite values to slot {expected[0]} alone, and changed the slots {changed[:8]}"
        )


class _Probe:
    """A method for each op that writes a cache, named after it."""

    def __init__(self, device: torch.device, tuned: bool, dtype: torch.dtype, rows: int) -> None:
        self.tuned, self.device, self.dtype = tuned, device, dtype
        self.label = f"({'tuned' if tuned else 'reference'}, {'FP8' if dtype == FP8 else 'BF16'} cache, {rows} rows)"
        pages = latent_page(512, 64, dtype), index_page(128, dtype)
        self.latent, self.index = (torch.zeros(PAGES, *shape, dtype=stored, device=device) for shape, stored in pages)
        self.batch = rows_for([0] * rows, [RESERVED_SLOT, CONTROL_SLOT, *[-1] * (rows - 2)], device)
        self.x, self.table = self._random(rows, 1024), self._random(1, 64).float()
        self.x[self.batch.slots != CONTROL_SLOT] = torch.nan

    def store_latent(self) -> None:
        rest: tuple = (
            self._random(512).float(),
            1e-5,
            self.table,
            self.batch.positions,
            self.batch.slots,
            self.latent,
            RESERVED_SLOT,
            True,
        )
        store_latent.pick(self.tuned)(self.x[:, :576], *rest)
        _judge(f"store_latent {self.label}", latents(self.latent, 64))

    def store_index(self) -> None:
        keys = self.x[:, :128].contiguous()
        values, scales = quantize.reference(keys, False) if self.dtype == FP8 else (keys, None)
        store_index.pick(self.tuned)(values, scales, self.batch.slots, self.index, RESERVED_SLOT)
        _judge(f"store_index {self.label}", index_keys(self.index))

    def prologue_keys(self) -> None:
        prologue_keys.pick(self.tuned)(*self._key_side())
        _judge(f"prologue_keys {self.label}", index_keys(self.index))

    def prologue(self) -> None:
        weight = self._random(32 * 128, 128).to(FP8), self._random(32, 1).float()
        query_side: tuple = *quantize.reference(self.x[:, :128], False), *weight, False
        arguments: tuple = self._key_side() + query_side
        prologue.pick(self.tuned)(*arguments)
        _judge(f"prologue {self.label}", index_keys(self.index))

    def store_pooled(self) -> None:
        self._pool("store_pooled", store_pooled, [self.x[:, :256].float()])

    def pooled_keys(self) -> None:
        self._pool("pooled_keys", pooled_keys, [self.x, self._random(256 + 32, 1024)])

    def pooled_prologue(self) -> None:
        query_side = self.x[:, :128].contiguous(), None, self._random(32 * 128, 128), None, False
        self._pool("pooled_prologue", pooled_prologue, [self.x, self._random(256 + 32, 1024)], *query_side)

    def move_rows(self) -> None:
        planes = self._sources(nan=PAGE, finite=PAGE + 1)
        ints = partial(torch.tensor, dtype=torch.int32, device=self.device)
        directory = torch.tensor(plane_directory(planes), device=self.device)
        move_rows.pick(self.tuned)(planes, directory, ints([0, 2]), ints([PAGE, PAGE + 1]), self.batch.slots[:2])
        for found in (latents(self.latent, 64), index_keys(self.index)):
            _judge(f"move_rows {self.label}", found[:PAGE])

    def transfer(self) -> None:
        """It copies whole pages: one whose first slot is NaN to page 0, and a finite one to page 1."""
        planes = self._sources(nan=PAGE, finite=2 * PAGE + CONTROL_SLOT)
        Transfer(Ledger(self.device), self.batch.page_table, self.tuned, planes)(
            [(MoveKind.COPY, 1, 0), (MoveKind.COPY, 2, 1)]
        )
        for found in (latents(self.latent, 64), index_keys(self.index)):
            _judge(f"transfer {self.label}", found[: 2 * PAGE], range(PAGE + CONTROL_SLOT, PAGE + CONTROL_SLOT + 1))

    def _pool(self, name: str, writer: Op, inputs: list[Tensor], *rest: object) -> None:
        """Every row completes a pool of its own request's."""
        rows, (shape, stored) = len(self.x), index_page(128, self.dtype, PAGE // 4)
        cache, rings = torch.zeros(PAGES, *shape, dtype=stored, device=self.device), self._random(rows, 8, 256).float()
        each, slots = torch.arange(rows, device=self.device).int(), self.batch.slots
        where = each, self.batch.positions + 3, torch.where(slots == CONTROL_SLOT, 4 * slots + 3, slots), 1, cache
        weights = *self._random(2, 128).float(), self._random(4, 128).float()
        writer.pick(self.tuned)(*inputs, *weights, rings, *where, RESERVED_SLOT, False, False, *rest)
        _judge(f"{name} {self.label}", index_keys(cache, 4))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device, torch.bfloat16)

    def _key_side(self) -> tuple:
        norm, where = self._random(2, 128).float(), (self.batch.positions, self.batch.slots, self.index)
        return self.x, self._random(128 + 32, 1024), *norm, self.table, *where, RESERVED_SLOT, True, False, False

    def _sources(self, nan: int, finite: int) -> list[Tensor]:
        planes = KvCache({0: self.latent}, {0: self.index}, self.table).planes([0])
        for plane, (slot, byte) in product(planes, ((nan, 0xFF), (finite, 0x3C))):
            plane[slot // PAGE, slot % PAGE] = byte
        return planes


def every_writer(device: torch.device, tuned: bool) -> str:
    """The writers are found by their schemas, so a new one cannot go unprobed."""

    def writes(packet: Callable[..., object]) -> bool:
        arguments = packet.reference._schema.arguments  # type: ignore[attr-defined]
        return any(a.name in WRITTEN and a.alias_info is not None and a.alias_info.is_write for a in arguments)

    names = [name for name, packet in packets().items() if writes(packet)]
    if unknown := [name for name in names if not hasattr(_Probe, name)]:
        raise NotRun(f"there is no probe for {', '.join(unknown)}")
    # Few rows and many take different kernels.
    for name, dtype, rows in product(names, (FP8, torch.bfloat16), (3, 40)):
        getattr(_Probe(device, tuned, dtype, rows), name)()
    return f"{', '.join(sorted(names))}, on FP8 and BF16 caches"


def every_layer(driver: Driver) -> str:
    """The same through the model's own layers, which must pass the reserved slot on."""
    shapes, execution = driver.core.config.shapes, driver.core.config.execution
    batch = rows_for([0, 0], [RESERVED_SLOT, CONTROL_SLOT], execution.device)
    x, latent = (
        torch.ones(2, n, dtype=execution.dtype, device=execution.device) for n in (shapes.hidden, shapes.query_rank)
    )
    x[0] = torch.nan
    for attention in attentions(driver):
        layer = attention.layer
        attention.write_keys(x, None, batch, kv_cache := small_cache(driver, layer))
        _judge(f"layer {layer}'s latent writer", latents(kv_cache.latent[layer], shapes.rope))
        if isinstance(attention.indexer, Indexer):
            _judge(f"layer {layer}'s index writer", index_keys(kv_cache.index[layer]))
            own = attention.indexer.prologue
            own(x, own.query.operand(latent), batch, kv_cache.index[layer].zero_())
            _judge(f"layer {layer}'s prologue", index_keys(kv_cache.index[layer]))
        elif attention.indexer is not None:  # the row that is aimed at slot 0 must stay out of the open pool too
            _judge(f"layer {layer}'s open pool", kv_cache.open_pools[layer].live[0], range(1))
    for recurrence in driver.core.runner.model.recurrences:
        kv_cache = small_cache(driver, recurrence.layer)
        recurrence(x, None, replace(batch, slots=torch.full_like(batch.slots, -1)), kv_cache, None)
        if any(state.live.any() for state in kv_cache.states()):
            raise Failed(f"padding rows change layer {recurrence.layer}'s recurrent state")
    return f"in all {len(shapes.cached_layers) + len(shapes.recurrent_layers)} layers"
