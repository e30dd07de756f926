"""A prompt chunk is dense where that pays, and its rows then get what their selections would give them."""

from typing import NamedTuple

import pytest
import torch

from dsa_runtime.kernels.arguments import DenseChunk, Rope, SelectedKeys, Unions, VisiblePrefixes
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.ops.dense_chunk import attend_with_dense_chunk, choose_dense_chunk
from dsa_runtime.ops.unions import unite
from tests.ops.overlap import assert_same_without_overlap
from tests.ops.test_attend import both_caches, read
from tests.tensors import BF16, I32, angle_table, both_backends, error, ints, latent_cache, on_gpu, poisoned, same_bits

pytestmark = pytest.mark.usefixtures("on_device")
PAGES = 700
SCALE = 0.1
NO_CHUNK = [0, 0, 0]
HUGE = 10**6  # as a union's length


class Rows(NamedTuple):
    """A batch, with the positions that each row has selected, or -1, and their slots."""

    prefixes: VisiblePrefixes
    row_starts: torch.Tensor
    positions: torch.Tensor
    selection: torch.Tensor


def random_rows(requests, k):
    """`requests` has the rows and the context of each. A context of 0 stands for padding rows."""
    table = torch.zeros(len(requests), 320, dtype=I32)
    free_pages = torch.randperm(PAGES - 1) + 1
    for number, (_, context) in enumerate(requests):
        pages, free_pages = free_pages.tensor_split([-(-context // 64)])
        table[-1 - number, : len(pages)] = pages
    counts = ints([rows for rows, _ in requests])
    entries = torch.arange(len(requests), dtype=I32).flip(0).repeat_interleave(counts)
    seen = torch.cat([torch.arange(context - rows, context, dtype=I32) + 1 for rows, context in requests]).clamp(min=0)
    width = max(int(seen.max()), k)
    preference = torch.rand(len(seen), width) - (torch.arange(width) >= seen[:, None]).float() * 2
    positions = preference.topk(k).indices.sort().values
    slots = table[entries[:, None], positions // 64] * 64 + positions % 64
    is_seen = positions < seen[:, None]
    row_starts = torch.cat([ints([0]), counts.cumsum(0).int()])
    return Rows(
        VisiblePrefixes(table, entries, seen), row_starts, positions.where(is_seen, -1), slots.where(is_seen, -1).int()
    )


def choose(backend, rows, union_lengths):
    lengths, *chunk = choose_dense_chunk.pick(backend)(
        rows.selection, union_lengths, rows.prefixes, rows.row_starts, PAGES
    )
    return lengths, DenseChunk(*chunk)


def skip_without_dense_chunks(backend):
    if backend is Backend.TRITON:
        pytest.skip("only Hopper has kernels for a dense chunk")


@both_backends
@pytest.mark.parametrize(
    ("requests", "union_length", "extent"),
    [
        ([(3, 40), (1029, 1100), (9, 0)], HUGE, [3, 1032, 1100]),
        ([(1024, 1024), (1030, 1200), (1030, 1100)], HUGE, [1024, 2054, 1200]),  # the first of the longest
        ([(1023, 1100), (1100, 0)], HUGE, NO_CHUNK),  # too few rows, and padding
        ([(1024, 1100)], 100, NO_CHUNK),  # its unions are cheaper
        on_gpu([(4, 70)] * 3 + [(0, 0)] * 1100 + [(4096, 16384)], HUGE, [12, 4108, 16384]),
        on_gpu([(4096, 16385)], HUGE, NO_CHUNK),
        on_gpu([(4096, 8192)], -1, [0, 4096, 8192]),
        on_gpu([(4096, 16384)], 3300, NO_CHUNK),
        on_gpu([(1100, 16384), (1000, 0)], -1, NO_CHUNK),
    ],
)
def test_the_choice_and_its_masks(backend, requests, union_length, extent):
    skip_without_dense_chunks(backend)
    rows = random_rows(requests, 2048 if union_length < 0 else 300)
    before = torch.full((-(-len(rows.selection) // 8),), union_length, dtype=I32)
    lengths, chunk = choose(backend, rows, before)
    assert chunk.extent.tolist() == extent
    first, end, keys = extent
    group_rows = 8 * torch.arange(len(before))
    assert torch.equal(lengths, before.masked_fill((first <= group_rows) & (group_rows + 8 <= end), -2))
    pages = rows.prefixes.page_table[rows.prefixes.requests[first], : -(-keys // 64)]
    assert torch.equal(chunk.pages[: len(pages)], pages) and not chunk.pages[len(pages) :].any()
    assert not chunk.masks[:first].any() and not chunk.masks[end:].any()
    for row in [*range(first, end, 61), *range(first, end)[-1:]]:
        bits = int.from_bytes(chunk.masks[row].cpu().numpy().tobytes(), "little")
        assert bits == sum(1 << position for position in rows.positions[row].tolist() if position >= 0)


class Layer(NamedTuple):
    queries: torch.Tensor
    up: torch.Tensor
    cache: torch.Tensor


def random_layer(rows, fp8):
    """The slots that no row sees are NaN."""
    values = latent_cache(32, fp8).flatten(0, 1)
    cache = poisoned((PAGES, 64, values.shape[1]), values.dtype)
    table, entries, seen = rows.prefixes
    for entry in entries.unique():
        positions = torch.arange(int(seen[entries == entry].max()))
        slots = table[entry, positions // 64] * 64 + positions % 64
        cache.flatten(0, 1)[slots] = values[torch.randint(len(values), slots.shape)]
    return Layer(torch.randn(len(seen), 8, 256, dtype=BF16), (torch.randn(8, 448, 512) / 20).to(BF16), cache)


def prepare(backend, rows):
    """The longest chunk is dense if it can be, since the choice is told that its unions are huge."""
    entries, lengths = unite.pick(backend)(rows.selection, 8, 8)
    marked, chunk = choose(backend, rows, torch.full_like(lengths, HUGE))
    return Unions(entries, lengths.where(marked == HUGE, marked), 8), chunk


def run(backend, rows, layer, unions, chunk, table):
    """The values that the FP8 results stand for."""
    angles = Rope(table, rows.prefixes.prefix_lens)
    keys = SelectedKeys(layer.cache, rows.selection), unions, chunk
    values, scales = attend_with_dense_chunk.pick(backend)(layer.queries, layer.up, angles, *keys, SCALE, True)
    return values.float() * scales.repeat_interleave(128, dim=1)


def exact_row(rows, layer, row, table):
    """In float64, and absorbed."""
    slots = rows.selection[row]
    keys = read(layer.cache, slots[slots >= 0])
    query = layer.queries[row].double()
    cos, sin = table[rows.prefixes.prefix_lens[row]].double().chunk(2)
    pairs = torch.view_as_complex(query[:, 192:].reshape(8, 32, 2).contiguous()) * torch.complex(cos, sin)
    absorbed = torch.einsum("hn,hnl->hl", query[:, :192], layer.up[:, :192].double())
    scores = torch.cat([absorbed, torch.view_as_real(pairs).flatten(1)], dim=1) @ keys.T * SCALE
    return torch.einsum("hl,hvl->hv", scores.softmax(1) @ keys[:, :512], layer.up[:, 192:].double()).flatten()


def check_rows(found, rows, layer, numbers, table):
    """Rounding to FP8 accounts for 2.7%."""
    for row in numbers:
        if rows.prefixes.prefix_lens[row]:
            assert error(found[row], exact_row(rows, layer, row, table)) < 0.032, row
        else:
            assert not found[row].any(), row


@both_backends
@both_caches
@pytest.mark.parametrize(
    ("requests", "k", "is_dense"),
    [
        ([(3, 40), (1029, 1100), (9, 0)], 300, True),
        on_gpu([(4, 9000), (4, 0), (300, 301), (2047, 2047), (70, 3000), (30, 0)], 2048, True),
        on_gpu([(5, 100), (3000, 9001)], 2051, True),
        on_gpu([(4096, 16384), (20, 0)], 2048, True),
        on_gpu([(2100, 20000), (20, 0)], 2048, False),
    ],
)
def test_every_row_attends_to_its_selection(backend, fp8, requests, k, is_dense):
    skip_without_dense_chunks(backend)
    rows = random_rows(requests, k)
    layer = random_layer(rows, fp8)
    table = angle_table(20001)
    unions, chunk = prepare(backend, rows)
    assert chunk.extent.any() == is_dense
    found = run(backend, rows, layer, unions, chunk, table)
    assert found.isfinite().all()
    edges = (row + offset for row in rows.row_starts.tolist() for offset in (-1, 0))
    check_rows(found, rows, layer, {*range(0, len(found), 67), *edges} - {-1, len(found)}, table)


@pytest.mark.gpu
def test_the_kernels_round_as_the_reference_does():
    """Scores that grow along the keys make the kernel rescale its totals, and one row has selected nothing."""
    rows = random_rows([(5, 100), (2100, 5000)], 2048)
    rows.selection[900] = -1
    layer = random_layer(rows, fp8=False)
    layer.cache[rows.prefixes.page_table[0, :79], :, 512:] *= torch.linspace(0, 8, 79, dtype=BF16)[:, None, None]
    arguments = rows, layer, *prepare(Backend.HOPPER, rows), angle_table(5001)
    assert arguments[3].extent.any()
    found = run(Backend.HOPPER, *arguments)
    assert error(found, run(Backend.REFERENCE, *arguments)) < 0.02
    assert not found[900].any()


@pytest.mark.gpu
@both_caches
@pytest.mark.parametrize("broken", ["value", "infinity", "rotated value", "query"])
def test_a_nan_reaches_only_the_rows_that_select_it(fp8, broken):
    rows = random_rows([(2048, 2048)], 2048)
    layer = random_layer(rows, fp8)
    slot = layer.cache.flatten(0, 1)[int(rows.selection[700, 700])]  # row 700's own key
    if broken == "query":
        layer.queries[700:] = torch.nan
    elif broken == "value":
        slot[300] = 255 if fp8 else torch.nan
    elif broken == "rotated value":
        slot[-2:] = 255 if fp8 else torch.nan
    elif fp8:
        slot[512:516].view(torch.float32).fill_(torch.inf)
    else:
        slot[7] = torch.inf
    table = angle_table(2049)
    unions, chunk = prepare(Backend.HOPPER, rows)
    assert chunk.extent.any()
    found = run(Backend.HOPPER, rows, layer, unions, chunk, table)
    assert found[:700].isfinite().all() and found[700:].isnan().any(1).all()
    check_rows(found, rows, layer, [0, 640, 699], table)


@pytest.mark.gpu
def test_the_bits_do_not_depend_on_which_pages_a_request_has():
    rows = random_rows([(2100, 5000)], 2048)
    layer = random_layer(rows, fp8=True)
    table = angle_table(5001)
    expected = run(Backend.HOPPER, rows, layer, *prepare(Backend.HOPPER, rows), table)
    moved_to = torch.randperm(PAGES, dtype=I32)
    prefixes = rows.prefixes._replace(page_table=moved_to[rows.prefixes.page_table])
    rows = rows._replace(prefixes=prefixes, selection=moved_to[rows.selection // 64] * 64 + rows.selection % 64)
    layer = layer._replace(cache=layer.cache[moved_to.argsort()])
    assert same_bits(run(Backend.HOPPER, rows, layer, *prepare(Backend.HOPPER, rows), table), expected)


@pytest.mark.gpu
def test_overlapping_launches_give_the_bits_of_a_run_that_waits():
    rows = random_rows([(4, 9000), (300, 301), (2047, 4000), (30, 0)], 2048)
    first = random_layer(rows, fp8=True)
    table = angle_table(9001)

    def layers():
        layer = first
        for _ in range(2):
            unions, chunk = prepare(Backend.HOPPER, rows)
            for _ in range(3):
                values = run(Backend.HOPPER, rows, layer, unions, chunk, table)
                layer = layer._replace(queries=(values * 4).to(BF16).view(-1, 8, 256))
        return layer.queries

    assert_same_without_overlap(layers, replays=5)
