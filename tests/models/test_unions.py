"""A model unites each selection once, and hands the unions to every layer that reuses it."""

from unittest.mock import Mock

import pytest
import torch

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.kernels.dense_choice import IN_DENSE_CHUNK
from dsa_runtime.kernels.hopper import attend_dense
from dsa_runtime.kernels.unions import LEAST_ROWS, unions_may_pay
from dsa_runtime.models.selection import KeySharing
from dsa_runtime.ops.unions import attend_unions, unite
from tests.models.test_attention_fusion import attentions
from tests.models.test_moe_layer import planned_rank


def test_each_layer_gets_the_unions_of_its_own_selection():
    prompt = list(range(10, 20 + LEAST_ROWS))
    params = SamplingParams(max_tokens=3, temperature=0)
    united, attended = [], []

    def counting_unite(selection, heads, group_rows):
        united.append(selection)
        return unite.reference(selection, heads, group_rows)

    def checking_attend(queries, rotated_queries, cache, selection, unions, scale):
        attended.append(selection)
        entries, lengths = unite.reference(selection, queries.shape[1], unions.group_rows)
        assert torch.equal(unions.entries, entries) and torch.equal(unions.lengths, lengths)
        return attend_unions.reference(queries, rotated_queries, cache, selection, unions, scale)

    with Engine.from_overrides(["device=cpu", "spec=none"]) as engine:
        [expected] = engine.generate([prompt], params)
        engine.flush_cache()
        layers = attentions(engine._core.runner.model)
        for layer in layers:
            layer.key_sharing = KeySharing(layer.spec, counting_unite, choose_dense_chunk=None)
            layer.attend_unions = checking_attend
        [found] = engine.generate([prompt], params)
    assert found.token_ids == expected.token_ids
    assert len(united) == sum(layer.indexer is not None for layer in layers) < len(layers) == len(attended)


def test_each_verify_window_of_a_large_round_is_a_row_group():
    """It takes 24 requests with three drafts. Their prompts are too short for unions."""
    prompts = [[10 + number, 11, 12] for number in range(24)]
    attended = []

    def noting_attend(queries, rotated_queries, cache, selection, unions, scale):
        attended.append(unions)
        return attend_unions.reference(queries, rotated_queries, cache, selection, unions, scale)

    with Engine.from_overrides(["device=cpu", "spec=mtp"]) as engine:
        for layer in attentions(engine._core.runner.model):
            layer.key_sharing = KeySharing(layer.spec, unite.reference, choose_dense_chunk=None)
            layer.attend_unions = noting_attend
        engine.generate(prompts, SamplingParams(max_tokens=5, temperature=0, ignore_eos=True))
    assert attended[0].group_rows == 4
    assert attended[0].lengths.tolist() == [3 + 4] * 24  # the keys of a prompt and of its window


def selection_of_windows(windows, max_seq_len, choose_dense_chunk=None):
    """What a rank of eight makes of verify windows of four rows, each of which selects the same 64 keys."""
    sharing = KeySharing(Mock(heads=8, rope=64), unite.reference, choose_dense_chunk)
    slots = torch.arange(64, dtype=torch.int32).repeat(4 * windows, 1)
    return sharing(slots, Mock(max_query_len=4, max_seq_len=max_seq_len), cache=torch.empty(1))


def test_one_long_request_does_not_take_the_unions_from_short_ones():
    assert selection_of_windows(24, max_seq_len=131072).unions.lengths.tolist() == [64] * 24


def test_verify_windows_get_no_dense_chunk():
    """Its kernels count row groups of eight rows."""
    choose_dense_chunk = Mock(return_value=[None] * 4)
    assert selection_of_windows(attend_dense.LEAST_ROWS // 4, 8192, choose_dense_chunk).dense_choice is None


@pytest.mark.parametrize(
    ("rows", "heads", "max_query_len", "pays"),
    [
        (96, 8, 4, True),
        (64, 8, 4, False),
        (96, 8, 6, False),
        (96, 16, 4, False),
        (256, 16, 6, True),
        (256, 8, 1, False),
    ],
)
def test_which_batches_get_unions(rows, heads, max_query_len, pays):
    assert unions_may_pay(rows, heads, 64, max_query_len) == pays


def test_a_layer_that_cannot_go_dense_gets_the_unions_of_all_rows():
    """The layer that made its selection can, as when an adapter covers only some layers' `o_proj`."""
    prompt = list(range(10, 30)) * (attend_dense.LEAST_ROWS // 20 + 1)
    attended = []

    def choose_every_row(selection, lengths, prefixes, row_starts, cache_pages):
        return torch.full_like(lengths, IN_DENSE_CHUNK.value), None, None, None

    def checking_attend(queries, rotated_queries, cache, selection, unions, scale):
        _, lengths = unite.reference(selection, queries.shape[1], unions.group_rows)
        attended.append(torch.equal(unions.lengths, lengths))
        return torch.zeros_like(queries)

    with Engine.from_overrides(["device=cpu", "spec=none", "scheduler.chunk_tokens=4096"]) as engine:
        layers = attentions(engine._core.runner.model)
        for layer in layers:
            sharing = KeySharing(layer.spec, unite.reference, choose_every_row)
            layer.key_sharing = Mock(wraps=sharing, choose_dense_chunk=None)
            layer.attend_unions = checking_attend
        engine.generate([prompt], SamplingParams(max_tokens=1))
    assert attended == [True] * len(layers)


@pytest.mark.parametrize(
    ("overrides", "may_go_dense"),
    [
        ("model=glm-5.2 parallel.tp=8", True),
        ("model=glm-5.2 parallel.tp=8 deterministic=true", False),
        ("model=glm-5.2 parallel.tp=4", False),  # 16 heads
        ("model=glm-5.2-nvfp4 parallel.tp=8", False),  # its o_proj takes BF16
        ("model=glm-5.3-flash parallel.tp=8", False),  # it has no RoPE
    ],
)
def test_which_layers_may_have_a_dense_chunk(overrides, may_go_dense):
    _, model = planned_rank(f"{overrides} model.layers=4 spec=none")
    assert {layer.may_go_dense for layer in attentions(model)} == {may_go_dense}
