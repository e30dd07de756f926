import pytest
import torch

from dsa_runtime.cache.pools import Pools
from dsa_runtime.cache.transfer import Transfer
from dsa_runtime.memory.ledger import Ledger
from tests.tensors import I32, both_paths, index_cache, latent_cache

pytestmark = pytest.mark.usefixtures("on_device")


@both_paths
@pytest.mark.parametrize("fp8", [True, False])
def test_commands_keep_their_order_across_replays(tuned, fp8):
    caches, table = [latent_cache(5, fp8), index_cache(5, fp8)], torch.zeros(3, 600, dtype=I32)
    expected = [cache[[0, 2, 1, 1, 4]] for cache in caches]
    transfer = Transfer(Ledger(table.device), Pools({0: caches[0]}, {0: caches[1]}, torch.empty(0)), table, tuned)
    mappings = [(entry, number, 1000 * entry + number) for entry in (1, 2) for number in range(600)]
    transfer([(1, 3), (2, 1), (3, 2), (4, 4)], mappings)  # pages 1 and 2 swap through page 3
    assert all(map(torch.equal, caches, expected))
    assert table.tolist() == [[0] * 600, list(range(1000, 1600)), list(range(2000, 2600))]
