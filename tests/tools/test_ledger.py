import pytest

from dsa_runtime import SamplingParams
from dsa_runtime.models.layer import DecoderLayer
from dsa_runtime.models.rope import rope_table


def test_the_phases(checkpoint):
    with checkpoint().engine() as engine:
        assert list(engine.stats()["memory_phases"]) == ["before load", "after weights", "after capture", "steady"]
        engine.generate([[1, 2, 3]], SamplingParams(max_tokens=3, ignore_eos=True))
        stats = engine.stats()
    before, weights, captured, warm, steady = stats["memory_phases"].values()
    assert (before["owners"], set(weights["owners"])) == ({}, {"rope table", "weights"})
    assert captured["owners"] == warm["owners"] == steady["owners"] == stats["memory"]
    assert (steady["ledger"], stats["memory_warnings"]) == (sum(stats["memory"].values()), [])


@pytest.mark.parametrize(
    ("own_table", "warning"),
    [
        (lambda build, table: rope_table(build.weights.ledger, build.shapes, len(table)), "rope table: there are 3"),
        (lambda build, table: table.clone(), ".table and 1 more: 0.1 MiB that are not in the ledger"),
    ],
    ids=["booked", "unbooked"],
)
def test_a_rope_table_for_each_layer_is_named(checkpoint, monkeypatch, capsys, own_table, warning):
    init = DecoderLayer.__init__
    monkeypatch.setattr(DecoderLayer, "__init__", lambda self, b, n, table: init(self, b, n, own_table(b, table)))
    with checkpoint().engine("model.layers=2") as engine:
        [found] = engine.stats()["memory_warnings"]
    assert warning in found and found in capsys.readouterr().err
