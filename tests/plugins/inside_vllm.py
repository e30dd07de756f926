"""The plugin inside vLLM's real modules, on a CPU. test_inside.py runs this file in a process of its own.

vLLM cannot build a DSA model without a GPU, so the layer is its real class with attributes set by hand.
"""

from types import SimpleNamespace

import pytest
import torch
import vllm
from vllm import plugins as engine_plugins
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers import sparse_attn_indexer as indexer_layer
from vllm.models.deepseek_v32 import attention
from vllm.v1.attention.backends import registry
from vllm.v1.attention.backends.mla import flashmla_sparse
from vllm.v1.attention.backends.mla import indexer as indexer_backend
from vllm.v1.worker.gpu_worker import Worker

from dsa_runtime import DsaError
from dsa_runtime.plugins.vllm import targets
from dsa_runtime.plugins.vllm.backend import SparseBackend, SparseImpl
from tests.plugins import stand_ins
from tests.tensors import BF16, FP8, I32, error, index_cache, ints, latent_cache

TARGETS = targets.START_UP, targets.SELECT, targets.ATTEND
FLASHMLA_SPARSE = registry.AttentionBackendEnum.FLASHMLA_SPARSE
TOP_K, PAGES = 128, 12


def slots_of(requests, page_table, positions, **_):
    slots = page_table[requests[:, None], positions // 64] * 64 + positions % 64
    return slots.masked_fill(positions < 0, -1)


class TopK:
    def __call__(self, logits, lengths, window, out, k, longest):
        out.copy_(stand_ins.best_positions(logits, lengths, k))

    def takes_bf16_logits(self, *_):
        return False


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    """Stands in for vLLM's CUDA kernels, and lists those that are called."""
    calls = []

    def logits(queries_and_scales, *arguments, **options):
        calls.append("select")
        return stand_ins.paged_logits(queries_and_scales[0], *arguments, **options)

    def attend(**arguments):
        calls.append("attend")
        return stand_ins.sparse_attention(**arguments)

    monkeypatch.setattr(indexer_layer, "fp8_fp4_paged_mqa_logits", logits)
    monkeypatch.setattr(indexer_layer, "get_indexer_topk", lambda backend: TopK())
    monkeypatch.setattr(indexer_backend, "get_paged_mqa_logits_metadata", lambda lengths, page, sms: None)
    monkeypatch.setattr(indexer_backend, "get_num_sms", lambda: 132)
    monkeypatch.setattr(flashmla_sparse, "flash_mla_with_kvcache", attend)
    monkeypatch.setattr(flashmla_sparse, "triton_convert_req_index_to_global_index", slots_of)
    monkeypatch.setattr(flashmla_sparse, "get_mla_metadata", lambda: (None, None))
    monkeypatch.setattr("dsa_runtime.plugins.limits.is_hopper", lambda device: True)
    monkeypatch.setattr(registry, "_ATTN_OVERRIDES", {})
    for target in TARGETS:  # so that each is restored
        monkeypatch.setattr(str(target), target.current())
    return calls


@pytest.fixture
def load(monkeypatch):
    """load(value) has vLLM load its plugins, with that value in our variable."""

    def load_with(value):
        monkeypatch.setenv("DSA_RUNTIME_PLUGIN", value)
        monkeypatch.setattr(engine_plugins, "plugins_loaded", False)
        engine_plugins.load_general_plugins()

    return load_with


@pytest.fixture
def start(load):
    """start(value, heads) loads the plugin and starts a worker of one layer, which it returns."""

    def start_with(value, heads=8, change=lambda layer: None):
        Worker.compile_or_warm_up_model = lambda self: "warm"
        load(value)
        layer = make_layer(heads)
        change(layer)
        parallel = SimpleNamespace(decode_context_parallel_size=1, prefill_context_parallel_size=1)
        config = SimpleNamespace(parallel_config=parallel, attention_config=SimpleNamespace(hisparse_config=None))
        assert Worker.compile_or_warm_up_model(SimpleNamespace(vllm_config=config, get_model=lambda: layer)) == "warm"
        return layer

    return start_with


def without_init(cls, **attributes):
    made = cls.__new__(cls)
    if isinstance(made, torch.nn.Module):
        torch.nn.Module.__init__(made)
    vars(made).update(attributes)
    return made


def make_impl(cls, heads, buffer):
    settings = {"num_heads": heads, "q_head_size": 576, "softmax_scale": 0.1, "kv_cache_dtype": "fp8_ds_mla"}
    impl = without_init(cls, dcp_world_size=1, need_to_return_lse_for_decode=False, **settings)
    impl.init_topk_indices_buffer(None, buffer)
    return impl


def make_layer(heads):
    buffer = torch.full((16, TOP_K), -1, dtype=I32)
    indexer = SimpleNamespace(
        k_cache=SimpleNamespace(kv_cache=index_cache(PAGES).view(PAGES, 64, 132), prefix="index"),
        indexer_op=SimpleNamespace(topk_backend="auto", logits_dtype=torch.float32),
        topk_tokens=TOP_K,
        n_head=32,
        head_dim=128,
        quant_block_size=128,
        scale_fmt="ue8m0",
        max_model_len=256,
        max_total_seq_len=1024,
    )
    return without_init(
        attention.DeepseekV32Attention,
        indexer=indexer,
        impl=make_impl(FLASHMLA_SPARSE.get_class().get_impl_cls(), heads, buffer),
        kv_cache=latent_cache(PAGES),
        kv_cache_dtype="fp8_ds_mla",
        topk_indices_buffer=buffer,
    )


def select(layer, function, window, num_prefills=0):
    """As the model calls it, for three requests. The queries have two rows of padding."""
    torch.manual_seed(1)
    rows, indexer = 3 * window, layer.indexer
    lengths = ints([[250], [90], [180]]) + torch.arange(window, dtype=I32)
    table = torch.randperm(PAGES, dtype=I32).view(3, 4)
    decode = indexer_backend.DeepSeekV32IndexerDecodeMetadata(table, lengths, ints([window] * 3), False, None)
    metadata = indexer_backend.DeepseekV32IndexerMetadata(lengths, 256, lengths, 3, rows, num_prefills, 0, decode)
    queries, gates = torch.randn(rows + 2, 32, 128).to(FP8), torch.randn(rows + 2, 32)
    sizes = 128, "ue8m0", TOP_K, 128, 256, 1024
    buffer = layer.topk_indices_buffer.fill_(-1)
    with override_forward_context(ForwardContext({}, {"index": metadata}, {})):
        inputs = gates, "index", indexer.k_cache.kv_cache, queries, None, None, gates
        function(*inputs, *sizes, buffer, True, False, False, "", skip_topk_buffer_clear=True)
    return buffer.sort(1).values


def current():
    return [target.current() for target in TARGETS]


def test_unset_it_changes_nothing(load):
    before = current()
    load("")
    assert current() == before and not FLASHMLA_SPARSE.is_overridden()


def test_start_up_says_what_it_replaced(start, capsys):
    theirs = flashmla_sparse.FlashMLASparseImpl._fp8_flash_mla_kernel
    start("all")
    assert FLASHMLA_SPARSE.get_class() is SparseBackend
    assert flashmla_sparse.FlashMLASparseImpl._fp8_flash_mla_kernel is theirs
    said = capsys.readouterr().err
    assert "replaced select in vLLM 0.36.0" in said and "replaced attend in vLLM 0.36.0" in said


@pytest.mark.parametrize(("window", "num_prefills", "left"), [(1, 0, []), (4, 0, []), (1, 1, ["select"])])
def test_select_gives_vllms_positions(start, kernel_calls, window, num_prefills, left):
    layer = start("select")
    assert not FLASHMLA_SPARSE.is_overridden()
    theirs = select(layer, indexer_layer.sparse_attn_indexer, window)
    kernel_calls.clear()
    assert torch.equal(select(layer, attention.sparse_attn_indexer, window, num_prefills), theirs)
    assert kernel_calls == left


@pytest.mark.parametrize(("heads", "rows", "left"), [(8, 9, []), (64, 6, []), (64, 9, ["attend"])])
def test_forward_mqa_gives_vllms_results(start, kernel_calls, heads, rows, left):
    layer = start("attend", heads)
    layer.topk_indices_buffer.random_(-1, 256)
    metadata = SimpleNamespace(
        topk_start=0,
        fp8_use_mixed_batch=True,
        fp8_extra_metadata=flashmla_sparse.FlashMLASparseMetadata.FP8KernelMetadata(None, None, None),
        block_table=torch.randperm(PAGES, dtype=I32).view(3, 4),
        block_size=64,
        req_id_per_token=torch.arange(rows, dtype=I32) % 3,
        num_decode_tokens=0,
        num_actual_tokens=rows,
    )
    inputs = torch.randn(rows, heads, 576, dtype=BF16), layer.kv_cache, metadata, layer
    theirs, _ = make_impl(flashmla_sparse.FlashMLASparseImpl, heads, layer.topk_indices_buffer).forward_mqa(*inputs)
    kernel_calls.clear()
    assert isinstance(layer.impl, SparseImpl)
    assert error(layer.impl.forward_mqa(*inputs)[0], theirs) < 1e-2
    assert kernel_calls == left


def test_a_wrong_result_stops_start_up(start, monkeypatch):
    def in_base_2(**arguments):
        out, log_sums = stand_ins.sparse_attention(**arguments)
        return out, log_sums * 1.4427

    monkeypatch.setattr(flashmla_sparse, "flash_mla_with_kvcache", in_base_2)
    with pytest.raises(DsaError, match=r"our attend differs from .*_fp8_flash_mla_kernel"):
        start("all")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda layer: vars(layer).update(kv_cache_dtype="auto"), "fp8_ds_mla.*DSA_RUNTIME_PLUGIN=select "),
        (lambda layer: vars(layer).update(kv_cache=layer.kv_cache[::2]), "attend cannot be replaced: .* lie together"),
        (lambda layer: vars(layer).update(indexer=None), "no layer of GLM-5.2"),
    ],
)
def test_an_op_that_cannot_be_replaced_stops_start_up_with_nothing_applied(start, change, cause):
    before = current()[1:]
    with pytest.raises(DsaError, match=cause):
        start("all", change=change)
    assert current()[1:] == before


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_a_changed_signature_stops_vllm_with_its_name(load, target):
    target.replace(lambda self, renamed: None)
    with pytest.raises(SystemExit, match=rf"{target.name} takes \(self, renamed\)"):
        load("all")
    assert not FLASHMLA_SPARSE.is_overridden()


def test_another_release_stops_vllm(load, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with pytest.raises(SystemExit, match=r"supports vLLM 0.36.0, but this is 0.37.0"):
        load("all")


def test_another_plugins_backend_is_not_displaced(load):
    registry.register_backend(FLASHMLA_SPARSE, "other.Backend")
    with pytest.raises(SystemExit, match=r"another plugin has registered other.Backend"):
        load("all")
