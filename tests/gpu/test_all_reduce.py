"""The fused all-reduce by itself. One GPU shows its protocol and its sums, but nothing of NVLink."""

import os
import random
import sys
import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist

from dsa_runtime.kernels.hopper.all_reduce import EMPTY, MAX_ROWS, AllReduceKernel, inbox_words, is_two_shot
from dsa_runtime.parallel import symmetric
from dsa_runtime.parallel.fused import FusedAllReduce
from dsa_runtime.parallel.store_group import StoreGroup
from tests import ranks as processes
from tests.stream_ranks import StreamRanks, process_for_streams

pytestmark = [pytest.mark.gpu, pytest.mark.whole_gpu]

WIDTH, EPS = 6144, 1e-5
BF16_STEP, FP8_STEP = 2**-8, 2**-4  # the most by which rounding changes a value, relative to it


@pytest.fixture(scope="module")
def apart():
    with process_for_streams() as call:
        yield call


def draw(ranks, width):
    """Shares, a residual and a gain. Two shares are large and cancel, so a sum in BF16 would lose the others."""
    torch.manual_seed(0)
    shares, residual = torch.randn(ranks, MAX_ROWS, width), torch.randn(MAX_ROWS, width)
    if ranks > 2:
        shares[0] *= 512
        shares[-1] = -shares[0]
    return shares.bfloat16(), residual.bfloat16(), 1 + torch.randn(width) / 4


def all_forms(fused, share, residual, gain):
    quantized = fused.sum_and_norm(share, residual, gain, EPS, True)
    return fused.sum(share), *quantized, *fused.sum_and_norm(share, residual, gain, EPS, False)


def assert_matches_float64(outputs, shares, residual, gain):
    plain_sum, normed, total, values, scales, unquantized_normed, unquantized_total = outputs

    def assert_close(found, expected, allowed):
        assert ((found.double() - expected).abs() <= allowed + 1e-3).all()

    exact_sum = shares.double().sum(0)
    assert_close(plain_sum, exact_sum, BF16_STEP * exact_sum.abs())
    exact_total = exact_sum + residual.double()
    total_error = 1.01 * BF16_STEP * (exact_sum.abs() + exact_total.abs())  # the sum is rounded before it is added
    assert_close(total, exact_total, total_error)
    factor = gain.double() / (exact_total.square().mean(1, keepdim=True) + EPS).sqrt()
    exact_norm = exact_total * factor
    norm_error = total_error * factor.abs() + 1.5 * BF16_STEP * exact_norm.abs()
    assert_close(normed, exact_norm, norm_error)
    restored = values.double() * scales.double().repeat_interleave(128, dim=1)
    assert_close(restored, exact_norm, 1.1 * norm_error + FP8_STEP * exact_norm.abs())
    assert torch.equal(unquantized_normed, normed) and torch.equal(unquantized_total, total)


def same_bits(these, those):
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in zip(these, those, strict=True))


def check_sums(count, width):
    ranks, (shares, residual, gain) = StreamRanks(count, width), draw(count, width)

    def run(rows):
        return ranks.run(lambda rank, fused: all_forms(fused, shares[rank, rows], residual[rows], gain))

    whole, *others = run(slice(MAX_ROWS))
    assert_matches_float64(whole, shares, residual, gain)
    assert all(same_bits(other, whole) for other in others)
    for rows in slice(1), slice(500, 504), slice(3, 70):  # a row's bits depend on neither its batch nor the shots
        assert all(same_bits(found, [output[rows] for output in whole]) for found in run(rows))
    assert not ranks.failed


@pytest.mark.parametrize(("count", "width"), [(2, WIDTH), (4, WIDTH), (8, WIDTH), (3, 256), (8, 8192)])
def test_sums_match_float64_with_the_same_bits_everywhere(apart, count, width):
    assert not is_two_shot(8, 4 * WIDTH * 2) and is_two_shot(4, 67 * WIDTH * 2)
    apart(check_sums, count, width)


def check_the_mark_of_an_empty_slot():
    ranks, shares = StreamRanks(2, WIDTH), torch.ones(2, 1, WIDTH, dtype=torch.bfloat16)
    shares[1, 0, :2].view(torch.int32).fill_(EMPTY)
    for found in ranks.run(lambda rank, fused: fused.sum(shares[rank])):
        assert found[0, :2].isnan().all() and (found[0, 2:] == 2).all()
    assert not ranks.failed


def test_data_that_looks_like_an_empty_slot_still_arrives(apart):
    apart(check_the_mark_of_an_empty_slot)


def check_replays(count, replays):
    """Every call has other data than the last few, so a stale slot would show."""
    ranks, chance, variants = StreamRanks(count, WIDTH), random.Random(0), 5
    shares = torch.randint(-8, 9, (count, variants, 96, WIDTH)).bfloat16()  # whose sums are exact
    expected, residual, gain = shares.sum(0), torch.zeros_like(shares[0, 0]), torch.ones(WIDTH)
    calls, mistakes = torch.zeros(2, count, 1, dtype=torch.int64)

    def two_calls(rows, rank, fused):
        variant = (calls[rank] + torch.arange(2)) % variants
        first, second = shares[rank, :, :rows][variant]
        totals = fused.sum(first), fused.sum_and_norm(second, residual[:rows], gain, EPS, True)[1]
        mistakes[rank] += (torch.stack(totals) != expected[:, :rows][variant]).sum()
        calls[rank] += 2

    by_size = [ranks.capture(partial(two_calls, rows))[0] for rows in (1, 2, 4, 7, 12, 40, 96)]
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    for _ in range(replays):
        with torch.cuda.stream(chance.choice(ranks.streams)):
            torch.cuda._sleep(chance.choice([1, 3_000, 30_000, 300_000]))  # cycles
        ranks.replay(chance.choice(by_size))
        assert not ranks.failed
    torch.cuda.synchronize()
    assert (calls == 2 * replays).all() and not mistakes.any() and not ranks.failed


@pytest.mark.parametrize("count", [2, 4, 8])
def test_replays_of_mixed_sizes_with_a_rank_delayed_at_random(apart, count):
    apart(check_replays, count, 10_000)


def check_an_absent_rank(rows, timeout_s, abort_after_s):
    ranks, (shares, residual, gain) = StreamRanks(4, WIDTH, timeout_s), draw(4, WIDTH)

    def many_calls(rank, fused):
        return [fused.sum_and_norm(shares[rank, :rows], residual[:rows], gain, EPS, True)[0] for _ in range(20)]

    graphs, results = ranks.capture(many_calls)
    torch.cuda.synchronize()
    present = ranks.ranks[:3]
    if abort_after_s:
        threading.Timer(abort_after_s, lambda: [fused.kernel.abort() for fused in present]).start()
    ranks.replay(graphs[:3])
    assert not ranks.failed
    torch.cuda.synchronize()
    assert all(fused.kernel.failed for fused in present)
    assert all(outputs[0].isnan().all() for outputs in results[:3])


@pytest.mark.parametrize("rows", [1, 64], ids=["one shot", "two shots"])
@pytest.mark.parametrize(("timeout_s", "abort_after_s"), [(0.5, None), (10**6, 0.5)], ids=["deadline", "abort"])
def test_a_rank_that_never_arrives_is_given_up(apart, rows, timeout_s, abort_after_s):
    apart(check_an_absent_rank, rows, timeout_s, abort_after_s)


def check_as_a_process():
    torch.set_default_device(device := torch.device("cuda", 0))
    rank, store = int(os.environ["RANK"]), dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    peers = StoreGroup(store, [0, 1], rank, 60, threading.Event())
    if rank == 0:  # as for an earlier engine, which moves torch's counter on this rank alone
        symmetric.rendezvous(symmetric.allocate(1, 0, device), peers.subgroup("earlier", [0]))
    inboxes = symmetric.rendezvous(symmetric.allocate(inbox_words(2, WIDTH), EMPTY, device), peers)
    fused = FusedAllReduce(AllReduceKernel(rank, inboxes.addresses, WIDTH, device, 30), inboxes)
    shares, residual, gain = draw(2, WIDTH)
    for rows in 1, 6, MAX_ROWS:
        arguments = shares[rank, :rows], residual[:rows], gain
        uncaptured, graph = all_forms(fused, *arguments), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = all_forms(fused, *arguments)
        graph.replay()
        assert_matches_float64(outputs, shares[:, :rows], residual[:rows], gain)
        assert same_bits(outputs, uncaptured)
    peers.barrier()


def test_two_processes_over_symmetric_memory():
    script = "from tests.gpu.test_all_reduce import check_as_a_process; check_as_a_process()"
    processes.run([sys.executable, "-c", script], 2, **processes.SHARING_ONE_GPU)
