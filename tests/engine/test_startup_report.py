"""What an engine says about its streams while it starts."""

import pytest

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.runner.model_runner import ModelRunner


@pytest.mark.parametrize(("streams", "warns"), [(2, False), (3, True)])
def test_a_prefill_beyond_the_stream_bound_starts_with_a_warning(monkeypatch, capsys, streams, warns):
    monkeypatch.setattr(ModelRunner, "capture", lambda runner: {"round": 2, "prefill": streams, "transfer": None})
    with Engine.from_overrides(["device=cpu"]) as engine:
        assert engine._core.runner._stream_bounds() == {"round": 2, "transfer": 2}
    assert ("more streams than graphs.max_streams=2: prefill on 3." in capsys.readouterr().err) == warns


@pytest.mark.parametrize(("rows", "forks"), [(512, True), (513, False)])
def test_a_prologue_of_many_rows_does_not_fork(monkeypatch, rows, forks):
    with Engine.from_overrides(["device=cpu", "spec=none"]) as engine:
        prologue, asked = engine._core.runner.model.layers[0].attention.indexer.prologue, []
        run = prologue.keys_and_queries
        monkeypatch.setattr(prologue, "two_streams", True)
        monkeypatch.setattr(prologue, "keys_and_queries", lambda *all: asked.append(all[-1]) or run(*all[:-1], False))
        engine.generate([[5] * (rows - 2)], SamplingParams(max_tokens=1))  # with a padded window and a padded chunk
    assert asked == [forks]
