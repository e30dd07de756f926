"""The plugin inside SGLang's real modules. test_inside.py runs this file in a process of its own."""

import pytest
import sglang
import torch
from sglang.srt import plugins as engine_plugins
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_context, get_parallel

from dsa_runtime import DsaError, ops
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

    def watch(name):
        op = getattr(ops, name)
        monkeypatch.setattr(ops, name, lambda *arguments, **options: names.append(name) or op(*arguments, **options))

    for name in ("prologue", "select", "attend"):
        watch(name)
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
    backend.init_forward_metadata(batch)
    attend = backend.forward_decode if batch.forward_mode.is_decode() else backend.forward_extend
    with torch.no_grad(), forward_context(ForwardContext(attn_backend=backend)):
        chosen = indexer.forward_cuda(x, latent, positions, batch, 0)
        used = chosen if selection is None else selection
        return chosen, attend(queries, None, None, layer, batch, False, q_rope=rotated, topk_indices=used)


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
    assert "with any number of rows, and prefill from 512 rows" in said


@pytest.mark.parametrize(
    ("value", "heads", "mode", "new_tokens", "ours"),
    [
        ("all", 8, "DECODE", [1, 1, 1], ["prologue", "select", "attend"]),
        ("all", 8, "TARGET_VERIFY", [4, 4, 4], ["prologue", "select", "attend"]),
        ("all", 8, "DRAFT_EXTEND_V2", [4, 4, 4], ["prologue", "select", "attend"]),
        ("all", 8, "EXTEND", [200, 20, 300], ["select", "attend"]),
        ("all", 8, "EXTEND", [30, 2, 9], []),
        ("all", 64, "DECODE", [1, 1, 1], ["prologue", "select", "attend"]),
        ("all", 64, "TARGET_VERIFY", [4, 4, 4], ["prologue", "select"]),
        ("attend", 8, "DECODE", [1, 1, 1], ["attend"]),
    ],
)
def test_a_layer_gives_sglangs_results(load, server_args, called, value, heads, mode, new_tokens, ours):
    runner = make_runner(server_args, heads)
    fill(runner)
    inputs = runner, *make_batch(runner, ForwardMode[mode], new_tokens)
    index = state(runner)[0]
    unwritten = index.clone()
    their_selection, theirs = run_layer(*inputs)
    load(value)
    ModelRunner.init_attention_backends(runner)
    index.copy_(unwritten)
    called.clear()
    selection, out = run_layer(*inputs, their_selection)
    assert called == ours
    assert error(out, theirs) < 1e-2
    for mine, other in zip(selection.tolist(), their_selection.tolist(), strict=True):
        assert len(set(mine) ^ set(other)) <= 12  # SGLang rounds the gates and the raw keys to BF16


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
