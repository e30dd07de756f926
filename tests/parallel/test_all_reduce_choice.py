"""What can be said about `parallel.all_reduce` without a GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from dsa_runtime import DsaError, Engine
from dsa_runtime.parallel.all_reduce_choice import rows_to_fuse
from dsa_runtime.parallel.store_group import StoreGroup
from dsa_runtime.parallel.symmetric import _RenumberedStore

NCCL_TIMES = 17, 18, 20, 30, 50, 70  # for 1, 4, 16, 64, 256 and 512 rows


@pytest.mark.parametrize(
    ("fused_times", "rows"),
    [
        ((4, 5, 6, 12, 40, 70), 512),
        ((4, 5, 6, 12, 60, 65), 64),
        ((4, 19, 6, 12, 40, 60), 1),
        ((18, 5, 6, 12, 40, 60), 0),
    ],
)
def test_the_fused_one_runs_up_to_the_first_size_at_which_it_loses(fused_times, rows):
    assert rows_to_fuse(fused_times, NCCL_TIMES) == rows


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["parallel.tp=2"], "needs the tuned kernels, on a Hopper GPU"),
        (["parallel.cp=2"], r"needs a parallel\.tp from 2 to 8"),
        (["parallel.tp=2", "parallel.alone=true", "model.weights=random"], r"parallel\.alone skips the collectives"),
    ],
)
def test_where_the_fused_one_cannot_run_asking_for_it_is_refused(overrides, cause):
    with pytest.raises(DsaError, match=rf"all_reduce=fused cannot run: .*{cause}\. Use parallel\.all_reduce=auto"):
        Engine.from_overrides(["device=cpu", "parallel.all_reduce=fused", *overrides])


def test_ranks_meet_although_torch_numbers_their_exchanges_differently():
    store = dist.HashStore()
    seasoned, new = _RenumberedStore(store), _RenumberedStore(store)
    for exchange in range(2):
        seasoned.set(f"CUDASymmetricMemory/{6 + exchange}/0", f"{exchange} from 0")
        new.set(f"CUDASymmetricMemory/{exchange}/1", f"{exchange} from 1")
        assert seasoned.check([f"CUDASymmetricMemory/{6 + exchange}/1"])
        assert seasoned.get(f"CUDASymmetricMemory/{6 + exchange}/1") == f"{exchange} from 1".encode()
        assert new.get(f"CUDASymmetricMemory/{exchange}/0") == f"{exchange} from 0".encode()


def test_the_rendezvous_does_not_wait_long_for_a_rank_that_has_failed(monkeypatch):
    monkeypatch.setattr("dsa_runtime.parallel.symmetric.PATIENCE_SECONDS", 0.05)
    with pytest.raises(RuntimeError, match="another rank did not share its buffer"):
        _RenumberedStore(dist.HashStore()).get("CUDASymmetricMemory/0/1")


def test_one_ranks_complaint_reaches_all():
    store = dist.HashStore()

    def rank(number):
        ranks = StoreGroup(store, range(3), number, 60, threading.Event())
        return ranks.first_complaint(None), ranks.first_complaint(f"from {number}" if number else None)

    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(rank, range(3))) == [(None, "from 1")] * 3


def test_a_rank_that_does_not_answer_is_named():
    with pytest.raises(DsaError, match=r"Rank 5 did not answer within parallel\.timeout_s=0\.05"):
        StoreGroup(dist.HashStore(), [4, 5], 4, 0.05, threading.Event()).barrier()
