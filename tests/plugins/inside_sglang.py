"""The plugin inside SGLang's real modules. test_inside.py runs this file in a process of its own."""

from types import SimpleNamespace

import pytest
import sglang
import torch
from sglang.srt import plugins as engine_plugins
from sglang.srt.environ import envs
from sglang.srt.layers.attention import dsa_backend
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_context, get_parallel

from dsa_runtime import DsaError, ops
from dsa_runtime.ops import attention
from dsa_runtime.plugins.sglang import replacements
from dsa_runtime.plugins.sglang.targets import RELEASES
from tests.plugins import sglang_rank, stand_ins
from tests.plugins.sglang_rank import HIDDEN, RANK, make_runner
from tests.tensors import BF16, error, index_cache, latent_cache

TARGETS = RELEASES[sglang.__version__]
ONE_RANK = {"attn_tp_size": 1, "attn_cp_size": 1, "tp_size": 1, "tp_rank": 0, "attn_dcp_rank": 0}


@pytest.fixture(autouse=True)
def server_args(monkeypatch):
    sglang_rank.stand_in_for_cuda(monkeypatch)
    for target in TARGETS:  # so that each is restored
        monkeypatch.setattr(str(target), target.current())
    with (
        get_context().override_server_args(**sglang_rank.SERVER_ARGS) as arguments,
        get_parallel().override(**ONE_RANK),
    ):
        yield arguments


@pytest.fixture
def load(monkeypatch):
    """load(value) has SGLang load its plugins, with that value in our variable."""

    def load_with(value):
        monkeypatch.setenv("DSA_RUNTIME_PLUGIN", value)
        monkeypatch.setattr(engine_plugins, "_plugins_loaded", False)
        engine_plugins.load_plugins()

    return load_with


@pytest.fixture
def called(monkeypatch):
    """The names of our ops, as they are called."""
    names = []

    def watch(name, module, attribute):
        op = getattr(module, attribute)
        monkeypatch.setattr(module, attribute, lambda *inputs, **options: names.append(name) or op(*inputs, **options))

    watch("prologue", ops, "prologue")
    watch("select", ops, "select")
    watch("attend", attention, "attend_into")  # prefill goes around ops.attend
    return names


def current():
    return [target.current() for target in TARGETS]


def state(runner):
    pool = runner.token_to_kv_pool
    caches = pool.get_index_k_with_scale_buffer(layer_id=0), pool.get_key_buffer(0).view(torch.uint8)
    return [*caches, runner.req_to_token_pool.req_to_token]


def fill(runner):
    """Three requests on shuffled pages, with random keys."""
    index, latents, table = state(runner)
    index.copy_(index_cache(len(index)))
    latents.copy_(latent_cache(len(latents) // 64).view(latents.shape))
    pages = 1 + torch.randperm(48).view(3, 16)
    table[1:4] = (64 * pages[..., None] + torch.arange(64)).flatten(1)


def make_batch(runner, mode, new_tokens):
    """The batch and its rows' positions. The requests end after 1,000, 700 and 300 tokens."""
    ends, new = torch.tensor([1000, 700, 300]), torch.tensor(new_tokens)
    positions = torch.cat([torch.arange(end - count, end) for end, count in zip(ends, new, strict=True)])
    entries = torch.tensor([3, 1, 2])
    slots = runner.req_to_token_pool.req_to_token[entries.repeat_interleave(new), positions].long()
    lengths = ends - new if mode == ForwardMode.TARGET_VERIFY else ends
    batch = ForwardBatch(mode, 3, 0 * slots, entries, lengths, slots, int(lengths.sum()), seq_lens_cpu=lengths)
    batch.extend_num_tokens = len(slots)
    batch.extend_seq_lens, batch.extend_seq_lens_cpu = new, new_tokens
    batch.extend_prefix_lens, batch.extend_prefix_lens_cpu = ends - new, (ends - new).tolist()
    return batch, positions


def run_layer(runner, batch, positions, selection=None):
    """SGLang's own indexer and attention, on the same inputs each time. `selection` overrides the indexer's."""
    indexer, _, layer = runner.model
    backend, rows = runner.attn_backend, len(positions)
    torch.manual_seed(1)
    x, latent = torch.randn(rows, HIDDEN, dtype=BF16), torch.randn(rows, RANK, dtype=BF16)
    queries, rotated = (torch.randn(rows, layer.tp_q_head_num, width, dtype=BF16) for width in (512, 64))
    new_latents, new_keys = (torch.randn(rows, 1, width, dtype=BF16) for width in (512, 64))
    backend.init_forward_metadata(batch)
    attend = backend.forward_decode if batch.forward_mode.is_decode() else backend.forward_extend
    with torch.no_grad(), forward_context(ForwardContext(attn_backend=backend)):
        chosen = indexer.forward_cuda(x, latent, positions, batch, 0)
        used = chosen if selection is None else selection
        return chosen, attend(queries, new_latents, new_latents, layer, batch, True, rotated, new_keys, used)


def test_unset_it_changes_nothing(load):
    before = current()
    load("")
    assert current() == before


def test_start_up_says_what_it_replaced_and_restores_what_it_borrowed(load, server_args, capsys):
    runner = make_runner(server_args)
    fill(runner)
    before = [tensor.clone() for tensor in state(runner)]
    originals = current()
    load("all")
    ModelRunner.init_attention_backends(runner)
    assert not set(current()) & set(originals)
    assert all(map(torch.equal, state(runner), before))
    said = capsys.readouterr().err
    assert f"replaced prologue in SGLang {sglang.__version__} for decode and verify with up to 96 rows" in said
    assert "for decode and verify, and prefill from 512 rows" in said
    assert "for decode, verify and sparse prefill with any number of rows" in said


@pytest.mark.parametrize(
    ("value", "heads", "mode", "new_tokens", "ours"),
    [
        ("all", 8, "DECODE", [1, 1, 1], ["prologue", "select", "attend"]),
        ("all", 8, "TARGET_VERIFY", [4, 4, 4], ["prologue", "select", "attend"]),
        ("all", 8, "DRAFT_EXTEND_V2", [4, 4, 4], ["prologue", "select", "attend"]),
        ("all", 8, "EXTEND", [200, 20, 300], ["select", "attend"]),
        ("all", 8, "EXTEND", [30, 2, 9], ["attend"]),
        ("all", 64, "EXTEND", [30, 2, 9], []),
        ("all", 64, "EXTEND", [3, 2, 1], ["attend"]),
        ("all", 64, "DECODE", [1, 1, 1], ["prologue", "select", "attend"]),
        ("all", 64, "TARGET_VERIFY", [4, 4, 4], ["prologue", "select"]),
        ("attend", 8, "DECODE", [1, 1, 1], ["attend"]),
    ],
)
def test_a_layer_gives_sglangs_results(load, server_args, called, value, heads, mode, new_tokens, ours):
    runner = make_runner(server_args, heads)
    fill(runner)
    inputs = runner, *make_batch(runner, ForwardMode[mode], new_tokens)
    index, latents, _ = state(runner)
    unwritten = index.clone(), latents.clone()
    their_selection, theirs = run_layer(*inputs)
    their_latents = latents.clone()
    load(value)
    ModelRunner.init_attention_backends(runner)
    index.copy_(unwritten[0]), latents.copy_(unwritten[1])
    called.clear()
    selection, out = run_layer(*inputs, their_selection)
    assert called == ours
    assert error(out, theirs) < 1e-2 and torch.equal(latents, their_latents)
    for mine, other in zip(selection.tolist(), their_selection.tolist(), strict=True):
        assert len(set(mine) ^ set(other)) <= 12  # SGLang rounds the gates and the raw keys to BF16


def test_a_selection_with_gaps_between_its_rows_stays_with_sglang(load, server_args, called):
    runner = make_runner(server_args)
    fill(runner)
    inputs = runner, *make_batch(runner, ForwardMode.EXTEND, [30, 2, 9])
    selection, theirs = run_layer(*inputs)
    load("attend")
    ModelRunner.init_attention_backends(runner)
    called.clear()
    _, out = run_layer(*inputs, selection.repeat(1, 2)[:, : selection.shape[1]])
    assert called == [] and torch.equal(out, theirs)


def test_prefill_writes_to_the_buffer_of_sglangs_graph(load, server_args):
    runner = make_runner(server_args)
    fill(runner)
    batch, positions = make_batch(runner, ForwardMode.EXTEND, [30, 2, 9])
    selection, theirs = run_layer(runner, batch, positions)
    load("attend")
    ModelRunner.init_attention_backends(runner)
    padded = torch.zeros(48, 8 * 512, dtype=BF16)
    batch._attn_output = padded[:41]
    _, out = run_layer(runner, batch, positions, selection)
    assert out.data_ptr() == padded.data_ptr() and not padded[41:].any()
    assert error(out, theirs) < 1e-2


def test_another_prefill_backend_keeps_prefill(load, server_args, capsys):
    runner = make_runner(server_args)
    runner.attn_backend.dsa_prefill_impl = "flashmla_sparse"
    original = TARGETS.attend_prefill.current()
    load("attend")
    ModelRunner.init_attention_backends(runner)
    assert "for decode and verify with any number of rows;" in capsys.readouterr().err
    assert TARGETS.attend_prefill.current() is original


def test_without_the_fused_top_k_long_chunks_are_still_ours(load, server_args, capsys, monkeypatch):
    monkeypatch.setattr(dsa_backend, "transform_index_page_table_decode", stand_ins.slots_of_positions)
    runner = make_runner(server_args)
    runner.attn_backend.use_fused_topk = False
    load("attend")
    ModelRunner.init_attention_backends(runner)
    assert "for decode and verify with any number of rows, and prefill from 512 rows" in capsys.readouterr().err


def test_dense_prefill_stays_with_sglang_and_sparse_prefill_does_not(load, server_args, called, monkeypatch):
    """SGLang attends densely up to a length. At start-up that length is above the probes'."""
    backend_type = dsa_backend.DeepseekSparseAttnBackend
    threshold = envs.SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD

    def choose(backend, batch):
        backend.use_mha = batch.forward_mode.is_extend() and batch.seq_lens_cpu.max() <= threshold.get()

    monkeypatch.setattr(backend_type, "set_dsa_prefill_impl", choose)
    runner = make_runner(server_args)
    fill(runner)
    load("attend")
    with threshold.override(2048):
        ModelRunner.init_attention_backends(runner)
        assert threshold.get() == 2048
    inputs = runner, *make_batch(runner, ForwardMode.EXTEND, [30, 2, 9])
    called.clear()
    with threshold.override(999):
        selection, _ = run_layer(*inputs)
    assert called == ["attend"]
    runner.attn_backend.use_mha = True
    call = SimpleNamespace(self=runner.attn_backend, forward_batch=inputs[1], topk_indices=selection)
    assert replacements.attend_prefill(call) is None


def test_a_prefill_that_stores_nothing_stops_start_up(load, server_args, monkeypatch):
    attend_prefill = replacements.attend_prefill
    monkeypatch.setattr(replacements, "attend_prefill", lambda call: attend_prefill(call._replace(k=None)))
    load("attend")
    with pytest.raises(DsaError, match=r"our attend differs from .*forward_extend by .* in prefill"):
        ModelRunner.init_attention_backends(make_runner(server_args))


def test_a_wrong_result_stops_start_up(load, server_args, monkeypatch):
    def with_shifted_columns(queries, *arguments, **options):
        return stand_ins.finish_queries(queries.roll(1, 2), *arguments, **options)

    monkeypatch.setattr(dsa_indexer, "fused_q_indexer_rope_first_quant", with_shifted_columns)
    load("all")
    with pytest.raises(DsaError, match=r"our prologue differs from .*Indexer._fused_q_prepare_and_store"):
        ModelRunner.init_attention_backends(make_runner(server_args))


def test_an_op_that_cannot_be_replaced_stops_start_up_with_nothing_applied(load, server_args):
    load("all")
    before = current()
    with pytest.raises(DsaError, match=r"attend cannot be replaced: .*fp8_e4m3.*DSA_RUNTIME_PLUGIN=prologue,select "):
        ModelRunner.init_attention_backends(make_runner(server_args, fp8=False))
    assert current() == before


def test_the_rest_runs_on_a_bf16_cache(load, server_args, capsys):
    load("prologue,select")
    ModelRunner.init_attention_backends(make_runner(server_args, fp8=False))
    assert capsys.readouterr().err.count("replaced") == 2


def test_deterministic_inference_stops_start_up_even_if_its_own_flag_was_not_given(load, server_args):
    runner = make_runner(server_args)
    load("select")
    with (
        get_context().override_server_args(**sglang_rank.SERVER_ARGS, enable_deterministic_inference=True),
        pytest.raises(DsaError, match="uses deterministic inference"),
    ):
        assert not runner.server_args.enable_deterministic_inference
        ModelRunner.init_attention_backends(runner)


def test_another_model_stops_start_up(load, server_args):
    runner = make_runner(server_args)
    runner.model_config.hf_config.architectures = ["LlamaForCausalLM"]
    load("select")
    with pytest.raises(DsaError, match="the model is a LlamaForCausalLM"):
        ModelRunner.init_attention_backends(runner)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_a_changed_signature_stops_sglang_with_its_name(load, target):
    target.replace(lambda self, renamed: None)
    before = current()
    with pytest.raises(SystemExit, match=rf"{target.name} takes \(self, renamed\)"):
        load("all")
    assert current() == before


def test_another_release_stops_sglang(load, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "1.0.2")
    with pytest.raises(SystemExit, match=r"supports SGLang 0.5.17 and 1.0.1, but this is 1.0.2"):
        load("all")
