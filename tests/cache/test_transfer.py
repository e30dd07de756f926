import pytest
import torch

from dsa_runtime.cache.kv_cache import KvCache
from dsa_runtime.cache.states import allocate_state
from dsa_runtime.cache.transfer import Transfer
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.memory.paging import MoveKind
from tests.tensors import BF16, I32, both_backends, index_cache, latent_cache

pytestmark = pytest.mark.usefixtures("on_device")


@both_backends
@pytest.mark.parametrize("fp8", [True, False])
def test_commands_keep_their_order_across_replays(backend, fp8):
    caches, table = [latent_cache(5, fp8), index_cache(5, fp8)], torch.zeros(3, 600, dtype=I32)
    window = torch.randint(256, (5, 64, 20), dtype=torch.uint8)
    expected = [*(cache[[0, 2, 1, 1, 4]] for cache in caches), window[[0, 1, 2, 3, 1]]]
    full = KvCache({0: caches[0]}, {0: caches[1]}, torch.empty(0)).planes([0])
    transfer = Transfer(Ledger(table.device), table, backend, full, [window])
    swap = [(MoveKind.COPY, *pair) for pair in ((1, 3), (2, 1), (3, 2), (4, 4))]  # pages 1 and 2, through page 3
    mappings = [(entry, number, 1000 * entry + number) for entry in (1, 2) for number in range(600)]
    transfer([(MoveKind.COPY_SLIDING, 1, 4), *swap], mappings)
    assert all(map(torch.equal, [*caches, window], expected))
    assert table.tolist() == [[0] * 600, list(range(1000, 1600)), list(range(2000, 2600))]


@both_backends
@pytest.mark.parametrize("int8", [False, True])
def test_a_state_comes_back_from_its_checkpoint(backend, int8):
    table = torch.zeros(1, 1, dtype=I32)
    ledger = Ledger(table.device)
    convolution = allocate_state(ledger, (3, 10), BF16, requests=4, snapshots=2)
    recurrent = allocate_state(ledger, (3, 25, 32), torch.float32, requests=4, snapshots=2, int8=int8)
    for state in (convolution, recurrent):  # channels of very different sizes, the first all zeros
        state.live.normal_().mul_(torch.arange(state.live.shape[-2])[:, None] ** 4)
    before = convolution.live.clone(), recurrent.live.clone()
    transfer = Transfer(ledger, table, backend, [], states=[convolution, recurrent])
    # Checkpoint 2 serves two texts in turn, and entry 1 is reset only after it was stored.
    transfer(
        [
            (MoveKind.STORE, 1, 2),
            (MoveKind.RESET, 0, 1),
            (MoveKind.LOAD, 2, 3),
            (MoveKind.STORE, 2, 2),
            (MoveKind.LOAD, 2, 4),
        ]
    )
    for state, old in zip((convolution, recurrent), before, strict=True):
        assert torch.equal(state.live[[0, 2]], old[[0, 2]]) and not state.live[1].any()
        step = old[1:3].abs().amax(-1, keepdim=True) / 127 * (state.scales is not None)
        assert ((state.live[3:] - old[1:3]).abs() <= 0.501 * step).all()
    assert ledger.bytes["state checkpoints"] == 3 * (60 + (75 * (32 + 4) if int8 else 75 * 32 * 4))
