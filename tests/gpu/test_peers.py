"""Our ops on caches that the peers' kernels wrote, and theirs on ours. Skipped where the peers are not installed."""

import pytest
import torch

from dsa_runtime import ops
from dsa_runtime.kernels.arguments import CacheTarget, Norm, Rope
from dsa_runtime.ops.attention import store_latent
from tests.benchmarks.peers import Peers, sglang
from tests.benchmarks.workload import GLM, Workload
from tests.releases import releases, using
from tests.tensors import BF16, I32, error, poisoned, tuned_backend

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("on_device", "release")]

CONTEXT = 4096
writers = pytest.mark.parametrize("writer", ["ours", "theirs"])


@pytest.fixture(params=releases())
def release(request):
    with using(request.param):
        yield


@writers
def test_the_index_cache(writer):
    prefill, verify = Workload(1, CONTEXT, CONTEXT, indexers=1), Workload(1, 6, CONTEXT, indexers=1)
    [cache] = verify.index_caches = prefill.index_caches = [poisoned((prefill.pages, 8448), torch.uint8)]
    batch, peers = prefill.batch, Peers(prefill)
    verify.batch.page_table.copy_(batch.page_table)
    if writer == "ours":
        w = peers.weights[0]
        weights = w.key_gates, w.gain, w.shift, *prefill.latent, w.query.weight, w.query.scale, prefill.rope
        queries, gates = ops.prologue(prefill.x, *weights, peers.positions, peers.slots, cache)
    else:
        queries, gates = peers.prologue(0)
    queries, gates, batch = queries[-6:], gates[-6:].contiguous(), verify.batch
    ours = ops.select(
        queries, gates, cache.view(-1, 64, 1, 132), batch.page_table, batch.requests, batch.prefix_lens, window=6
    )
    for mine, theirs in zip(ours, Peers(verify).select(0, queries, gates), strict=True):
        assert torch.isin(mine, theirs).float().mean() > 0.999
    assert not torch.equal(ours[0], ours[1])  # as unreadable keys would give


@writers
@pytest.mark.parametrize("fp8", [True, False])
def test_the_latent_cache(writer, fp8):
    work, raw, slots = Workload(6, 1, 64, indexers=0), torch.randn(CONTEXT, 576, dtype=BF16), torch.arange(CONTEXT)
    latent = raw[:, :512].float()
    plain = (
        torch.cat([latent / latent.square().mean(1, keepdim=True).sqrt(), raw[:, 512:]], 1).to(BF16).view(-1, 64, 576)
    )
    if writer == "ours":  # position 0 rotates nothing
        cache = poisoned((CONTEXT // 64, 64, 656 if fp8 else 576), torch.uint8 if fp8 else BF16)
        angles, target = Rope(work.rope, 0 * slots.int()), CacheTarget(slots.int(), cache, -1)
        store_latent.pick(tuned_backend())(raw, Norm(torch.ones(512), 0.0), angles, target, True)
    else:
        places = "quantization.dsa_quant_k_cache:quantize_k_cache", "attention.dsa.quant_k_cache:quantize_k_cache"
        cache = sglang(*places)(plain[:, :, None])[:, :, 0] if fp8 else plain
    selection = torch.randint(-1, CONTEXT, (6, 2048), dtype=I32)
    ours = ops.attend(*work.queries.split([512, 64], 2), cache, selection, GLM.mla.softmax_scale)
    assert error(ours, Peers(work).attend(cache, selection)[:, :8]) < 1e-2
    keys = plain.view(-1, 576)[selection].float()
    logits = (work.queries.float() @ keys.mT * GLM.mla.softmax_scale).masked_fill(selection[:, None] < 0, -torch.inf)
    assert error(ours, logits.softmax(2) @ keys[..., :512]) < (8e-2 if fp8 else 6e-3)
