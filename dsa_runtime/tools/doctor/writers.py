"""The sentinel probe: a NaN row aimed at the reserved slot 0 must be dropped, and a finite one must reach slot 2."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor

from dsa_runtime.batch import Batch
from dsa_runtime.cache.allocation import CacheAllocator, CacheSizes
from dsa_runtime.cache.kv_cache import KvCache, planes_of
from dsa_runtime.cache.transfer import Transfer
from dsa_runtime.kernels.arguments import (
    CacheTarget,
    IndexFormat,
    KeyWeights,
    MlaWeights,
    Norm,
    PoolRows,
    PoolWeights,
    QueryProjection,
    Rope,
)
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.kernels.verify import plane_directory
from dsa_runtime.memory.layout import FP8, index_page, index_parts, latent_page, latent_parts
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import PAGE, RESERVED_SLOT, MoveKind
from dsa_runtime.models.attention import Attention
from dsa_runtime.models.indexer import Indexer
from dsa_runtime.ops.attention import store_latent
from dsa_runtime.ops.fused_attention import fused_attention
from dsa_runtime.ops.indexer import prologue, prologue_keys, store_index
from dsa_runtime.ops.pooled import pooled_keys, pooled_prologue, store_pooled
from dsa_runtime.ops.registry import Op, packets
from dsa_runtime.ops.rowwise import dequantize, quantize
from dsa_runtime.ops.unquantized_attention import unquantized_attention
from dsa_runtime.ops.verify import move_rows
from dsa_runtime.tools.doctor.check import Failed, NotRun
from dsa_runtime.tools.driver import Driver

CONTROL_SLOT = 2
PAGES = 3
PLAIN_KEYS = IndexFormat(hadamard=False, ue8m0=False)
CACHE_ARGUMENTS = {"cache", "planes", "full"}  # the names under which ops take the caches


def attentions(driver: Driver) -> Iterator[Attention]:
    return (module for module in driver.core.runner.model.modules() if isinstance(module, Attention))


def latents(cache: Tensor, rope: int) -> Tensor:
    """A latent cache's values in float32, by slot."""
    values, scales, rotated = latent_parts(cache, rope)
    return torch.cat([dequantize(values, scales), rotated.float()], dim=1)


def index_keys(cache: Tensor, pool: int = 1) -> Tensor:
    """An index cache's keys in float32, by slot or by pool of slots."""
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
    """A batch of one request's rows, on pages 0 and 1."""
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    zeros = ints([0] * len(slots))
    return Batch(
        tokens=zeros,
        positions=ints(positions),
        requests=zeros,
        slots=ints(slots),
        prefix_lens=zeros,
        ancestors=None,
        row_starts=ints([0, len(slots)]),
        page_table=ints([[0, 1]]),
        max_seq_len=2 * PAGE,
        max_query_len=len(slots),
    )


def _judge(writer: str, found: Tensor, expected: range = range(CONTROL_SLOT, CONTROL_SLOT + 1)) -> None:
    """Fail unless just the `expected` slots of a cache that was all zeros have been written."""
    changed = (found != 0).any(1).nonzero().flatten().tolist()
    if RESERVED_SLOT in changed and RESERVED_SLOT not in expected:
        raise Failed(f"{writer} writes the reserved slot {RESERVED_SLOT}")
    if changed != list(expected) or not found.isfinite().all():
        raise Failed(
            f"{writer} should write finite values to slot {expected[0]} alone, and changed the slots {changed[:8]}"
        )


class _Probe:
    """A method for each op that writes a cache, named after it. Only the row for `CONTROL_SLOT` is finite."""

    def __init__(self, device: torch.device, backend: Backend, dtype: torch.dtype, rows: int) -> None:
        self.device = device
        self.backend = backend
        self.dtype = dtype
        kernels = "reference" if backend is Backend.REFERENCE else "tuned"
        self.label = f"({kernels}, {'FP8' if dtype == FP8 else 'BF16'} cache, {rows} rows)"
        self.latent = self._zero_pages(*latent_page(512, 64, dtype))
        self.index = self._zero_pages(*index_page(128, dtype))

        self.batch = rows_for([0] * rows, [RESERVED_SLOT, CONTROL_SLOT] + [-1] * (rows - 2), device)
        self.x = self._random(rows, 1024)
        self.x[self.batch.slots != CONTROL_SLOT] = torch.nan
        self.rope = Rope(self._random(1, 64).float(), self.batch.positions)
        self.index_target = CacheTarget(self.batch.slots, self.index, RESERVED_SLOT)
        self.key_weights = KeyWeights(self._random(128 + 32, 1024), *self._random(2, 128).float())

    def store_latent(self) -> None:
        norm = Norm(self._random(512).float(), 1e-5)
        target = CacheTarget(self.batch.slots, self.latent, RESERVED_SLOT)
        store_latent.pick(self.backend)(self.x[:, :576], norm, self.rope, target, True)
        _judge(f"store_latent {self.label}", latents(self.latent, 64))

    def fused_attention(self) -> None:
        self._probe_attention(fused_attention, self._random(256, 2048).to(FP8), self._random(2, 16).float())

    def unquantized_attention(self) -> None:
        self._probe_attention(unquantized_attention, self._random(256, 2048), None)

    def store_index(self) -> None:
        keys = self.x[:, :128].contiguous()
        values, scales = quantize.reference(keys, False) if self.dtype == FP8 else (keys, None)
        store_index.pick(self.backend)(values, scales, self.index_target)
        _judge(f"store_index {self.label}", index_keys(self.index))

    def prologue_keys(self) -> None:
        prologue_keys.pick(self.backend)(self.x, self.key_weights, self.rope, self.index_target, True, PLAIN_KEYS)
        _judge(f"prologue_keys {self.label}", index_keys(self.index))

    def prologue(self) -> None:
        latent, latent_scale = quantize.reference(self.x[:, :128], False)
        query = QueryProjection(latent, latent_scale, self._random(32 * 128, 128).to(FP8), self._random(32, 1).float())
        write = prologue.pick(self.backend)
        write(self.x, self.key_weights, self.rope, self.index_target, True, PLAIN_KEYS, query, False)
        _judge(f"prologue {self.label}", index_keys(self.index))

    def store_pooled(self) -> None:
        self._probe_pooled(store_pooled, [self.x[:, :256].float()])

    def pooled_keys(self) -> None:
        self._probe_pooled(pooled_keys, [self.x, self._random(256 + 32, 1024)])

    def pooled_prologue(self) -> None:
        query = QueryProjection(self.x[:, :128].contiguous(), None, self._random(32 * 128, 128), None)
        self._probe_pooled(pooled_prologue, [self.x, self._random(256 + 32, 1024)], query, False)

    def move_rows(self) -> None:
        planes = self._planes_with(nan_slot=PAGE, finite_slot=PAGE + 1)
        ints = partial(torch.tensor, dtype=torch.int32, device=self.device)
        directory = torch.tensor(plane_directory(planes), device=self.device)
        move_rows.pick(self.backend)(planes, directory, ints([0, 2]), ints([PAGE, PAGE + 1]), self.batch.slots[:2])
        for found in (latents(self.latent, 64), index_keys(self.index)):
            _judge(f"move_rows {self.label}", found[:PAGE])

    def transfer(self) -> None:
        """Copy whole pages: one whose first slot is NaN to page 0, and a finite one to page 1."""
        planes = self._planes_with(nan_slot=PAGE, finite_slot=2 * PAGE + CONTROL_SLOT)
        transfer = Transfer(Ledger(self.device), self.batch.page_table, self.backend, planes)
        transfer([(MoveKind.COPY, 1, 0), (MoveKind.COPY, 2, 1)])
        for found in (latents(self.latent, 64), index_keys(self.index)):
            _judge(f"transfer {self.label}", found[: 2 * PAGE], range(PAGE + CONTROL_SLOT, PAGE + CONTROL_SLOT + 1))

    def _probe_attention(self, writer: Op, query_weight: Tensor, query_scale: Tensor | None) -> None:
        """With one head of GLM-5.2's widths, for which Hopper has kernels."""
        raw = torch.cat([self.x, self.x, self.x[:, :576]], dim=1)
        weights = MlaWeights(
            query_gain=self._random(2048).float(),
            latent_gain=self._random(512).float(),
            eps=1e-5,
            query_weight=query_weight,
            query_scale=query_scale,
            up=self._random(1, 448, 512),
        )
        target = CacheTarget(self.batch.slots, self.latent, RESERVED_SLOT)
        selection = self.batch.slots.new_full((len(raw), 64), -1)
        writer.pick(self.backend)(raw, weights, self.rope, target, selection, 1.0, True)
        _judge(f"{writer.name} {self.label}", latents(self.latent, 64))

    def _probe_pooled(self, writer: Op, inputs: list[Tensor], *last_arguments: object) -> None:
        """Each row is the last of a pool of 4, in a request of its own."""
        count = len(self.x)
        slots = self.batch.slots
        rows = PoolRows(
            requests=torch.arange(count, device=self.device).int(),
            positions=self.batch.positions + 3,
            slots=torch.where(slots == CONTROL_SLOT, 4 * slots + 3, slots),
            max_query_len=1,
        )
        gain, bias = self._random(2, 128).float()
        weights = PoolWeights(gain, bias, self._random(4, 128).float())
        rings = self._random(count, 8, 256).float()
        cache = self._zero_pages(*index_page(128, self.dtype, PAGE // 4))
        writer.pick(self.backend)(*inputs, weights, rings, rows, cache, RESERVED_SLOT, PLAIN_KEYS, *last_arguments)
        _judge(f"{writer.name} {self.label}", index_keys(cache, 4))

    def _zero_pages(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(PAGES, *shape, dtype=dtype, device=self.device)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.device, torch.bfloat16)

    def _planes_with(self, nan_slot: int, finite_slot: int) -> list[Tensor]:
        planes = planes_of("latent", self.latent) + planes_of("index", self.index)
        for plane in planes:
            plane[nan_slot // PAGE, nan_slot % PAGE] = 0xFF
            plane[finite_slot // PAGE, finite_slot % PAGE] = 0x3C
        return planes


def every_writer(device: torch.device, backend: Backend) -> str:
    """Probe each op that writes a cache. They are found by their schemas, so a new one cannot go unprobed."""
    names = [name for name, packet in packets().items() if _writes_a_cache(packet.reference._schema)]
    if unknown := [name for name in names if not hasattr(_Probe, name)]:
        raise NotRun(f"there is no probe for {', '.join(unknown)}")
    # Few rows and many take different kernels.
    for name, dtype, rows in product(names, (FP8, torch.bfloat16), (3, 40)):
        getattr(_Probe(device, backend, dtype, rows), name)()
    return f"{', '.join(sorted(names))}, on FP8 and BF16 caches"


def _writes_a_cache(schema: torch.FunctionSchema) -> bool:
    caches = (argument for argument in schema.arguments if argument.name in CACHE_ARGUMENTS)
    return any(cache.alias_info is not None and cache.alias_info.is_write for cache in caches)


def every_layer(driver: Driver) -> str:
    """The same probe through the model's own layers, which must pass the reserved slot on to their ops."""
    shapes = driver.core.config.shapes
    execution = driver.core.config.execution
    batch = rows_for([0, 0], [RESERVED_SLOT, CONTROL_SLOT], execution.device)
    query_latent = torch.ones(2, shapes.mla.query_rank, dtype=execution.dtype, device=execution.device)
    x = query_latent.new_ones(2, shapes.hidden)
    x[0] = torch.nan

    for attention in attentions(driver):
        layer = attention.layer
        kv_cache = small_cache(driver, layer)
        attention.write_keys(x, None, batch, kv_cache)
        _judge(f"layer {layer}'s latent writer", latents(kv_cache.latent[layer], shapes.mla.rope))
        if isinstance(attention.indexer, Indexer):
            _judge(f"layer {layer}'s index writer", index_keys(kv_cache.index[layer]))
            write = attention.indexer.prologue
            write(x, write.query.operand(query_latent), batch, kv_cache.index[layer].zero_())
            _judge(f"layer {layer}'s prologue", index_keys(kv_cache.index[layer]))
        elif attention.indexer is not None:  # the row that is aimed at slot 0 must stay out of the open pool too
            _judge(f"layer {layer}'s open pool", kv_cache.open_pools[layer].live[0], range(1))

    padding = replace(batch, slots=torch.full_like(batch.slots, -1))
    for recurrence in driver.core.runner.model.recurrences:
        kv_cache = small_cache(driver, recurrence.layer)
        recurrence(x, None, padding, kv_cache, None)
        if any(state.live.any() for state in kv_cache.states()):
            raise Failed(f"padding rows change layer {recurrence.layer}'s recurrent state")
    return f"in all {len(shapes.running_layers)} layers"
