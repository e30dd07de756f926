import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsa_runtime.kernels import kda as kda_kernels
from dsa_runtime.kernels.arguments import CacheTarget
from dsa_runtime.kernels.backend import Backend
from dsa_runtime.models import attention, indexer
from dsa_runtime.ops import rowwise, selection
from dsa_runtime.ops.kda import kda
from dsa_runtime.ops.registry import op
from dsa_runtime.tools.doctor import kernels, writers
from dsa_runtime.tools.doctor.check import run_check
from dsa_runtime.weights.files import DEMO
from tests.checkpoints import edit_json
from tests.ops.test_kda import Layer, rows_of
from tests.tensors import tuned_backend

CPU = torch.device("cpu")


@pytest.fixture
def examine(run_json, checkpoint, monkeypatch):
    """The checks that fail on a small model, with their details."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)

    def run(*overrides, folder=None):
        code, found = run_json("doctor", f"model.path={folder or checkpoint().folder}", "device=cpu", *overrides)
        failed = {check["name"]: check["detail"] for check in found["checks"] if check["status"] == "fail"}
        assert (code, found["verdict"]) == ((4, "reject") if failed else (3, "hold"))
        return failed

    return run


def test_what_cannot_run_is_no_pass(run_command, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    code, out, _ = run_command("doctor", "device=cpu")
    assert (code, out.splitlines()[-1]) == (3, "verdict: hold (not run: slot 0, kernels; stream bound; kernels)")
    assert out.count(" pass ") == 9
    assert "the checkpoint's template" in out


def test_a_model_that_cannot_chat_is_sound_but_says_so(run_json, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    folder = shutil.copytree(DEMO, tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    code, found = run_json("doctor", f"model.path={folder}", "device=cpu", "spec=none")
    assert code == 3
    assert "cannot chat" in found["config"]["chat"]


def test_sound_models_fail_nothing(examine, checkpoint):
    assert examine() == {}
    variant = "spec=tree", "indexer.fused=false", "indexer.hadamard=true", "indexer.quant=ue8m0", "cache.dtype=fp8"
    assert examine(*variant, folder=checkpoint("tuned", True, True).folder) == {}


@pytest.mark.parametrize(("module", "writer"), [(attention, "latent writer"), (indexer, "index writer")])
def test_a_layer_that_does_not_guard_slot_0(examine, monkeypatch, module, writer):
    monkeypatch.setattr(module, "RESERVED_SLOT", -1)
    assert examine() == {"slot 0, layers": f"layer 0's {writer} writes the reserved slot 0"}


@pytest.mark.parametrize(
    "name", ["store_latent", "fused_attention", "unquantized_attention", "store_index", "prologue_keys", "prologue"]
)
def test_an_op_that_does_not_guard_slot_0(monkeypatch, name):
    op = getattr(writers, name)

    def reserving_nothing(*parts):
        return op.reference(*(part._replace(reserved=-1) if isinstance(part, CacheTarget) else part for part in parts))

    unguarded = replace(op, reference=reserving_nothing)
    monkeypatch.setattr(writers, name, unguarded)
    found = run_check("", lambda: writers.every_writer(CPU, Backend.REFERENCE))
    assert (
        found.status == "fail" and found.detail.startswith(f"{name} (reference") and "reserved slot 0" in found.detail
    )


def test_a_writer_without_a_probe_is_not_passed(monkeypatch):
    monkeypatch.delattr(writers._Probe, "move_rows")
    assert run_check("", lambda: writers.every_writer(CPU, Backend.REFERENCE))[1:] == (
        "not run",
        "there is no probe for move_rows",
    )


def test_an_indexer_that_knows_one_pairing(examine, checkpoint, monkeypatch):
    always = replace(rowwise.rope, reference=lambda *args: rowwise.rope.reference(*args[:3], True))
    monkeypatch.setattr("dsa_runtime.ops.indexer.rope", always)
    wrong = "layer 0's index keys pair adjacent columns, but config.json pairs halves"
    assert examine(folder=checkpoint("deepseek").folder) == {"RoPE in use": wrong}


def test_a_config_with_the_wrong_pairing_for_its_weights(examine, tmp_path):
    folder, config = shutil.copytree(DEMO, tmp_path / "model"), json.loads((DEMO / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"indexer_rope_interleave": False}))
    assert examine("spec=none", folder=folder)["RoPE for the weights"].startswith("indexer_rope_interleave looks wrong")


@pytest.mark.parametrize("fp8", [False, True])
def test_a_nan_weight_and_a_stray_tensor(examine, checkpoint, tmp_path, fp8):
    folder, name = shutil.copytree(checkpoint("glm", fp8).folder, tmp_path / "model"), "experts.3.up_proj.weight"
    file = next(file for file in sorted(folder.glob("*.safetensors")) if any(k.endswith(name) for k in load_file(file)))
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    name = next(key for key in tensors if key.endswith(name))
    tensors[name][1, 2] = torch.nan
    save_file(tensors | {"model.stray": torch.ones(1)}, file)
    failed = examine(folder=folder)
    assert failed["finite weights"] == f"NaN or infinity in {name}" and "model.stray" in failed["tensors"]


def test_a_selection_that_ignores_the_scores(examine, monkeypatch):
    best = selection.best_positions
    monkeypatch.setattr(selection, "best_positions", lambda scores, *rest: best(torch.zeros_like(scores), *rest))
    assert "as if it had no scores" in examine()["generation"]


def test_one_dead_indexer_and_a_truncated_shard(examine, checkpoint, tmp_path):
    folder, name = shutil.copytree(checkpoint().folder, tmp_path / "model"), "layers.3.self_attn.indexer.weights_proj"
    [file] = (file for file in folder.glob("*.safetensors") if any(name in key for key in load_file(file)))
    save_file({key: tensor * (name not in key) for key, tensor in load_file(file).items()}, file)
    failed = examine(folder=folder)
    assert failed["generation"].startswith("layer 3 selected") and "all zero" in failed["RoPE in use"]
    (folder / "model.safetensors.index.json").unlink()
    file.write_bytes(file.read_bytes()[:-100])
    assert "truncated" in examine(folder=folder)["tensors"]


def test_a_users_mistake_is_no_verdict(run_command):
    assert run_command("doctor", "sampling.top_p=7")[0] == run_command("doctor", "parallel.tp=3")[0] == 2


def test_a_stuck_token(examine, checkpoint, monkeypatch):
    monkeypatch.setattr("dsa_runtime.models.decoder.Decoder.logits", lambda _, x: 99 * torch.eye(211)[[7] * len(x)])
    assert examine() == {"generation": "token 7 is stuck: it came 32 times in a row"}


def test_a_top_k_that_breaks_ties_its_own_way(monkeypatch):
    monkeypatch.setattr(kernels, "topk", lambda scores, lengths, k: scores.topk(k).indices.sort().values)
    assert run_check("", lambda: kernels.exact_topk(CPU)).status == "fail"


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize(("gain", "wrong"), [(1, False), (1.1, True)])
def test_a_kernel_is_held_to_its_reference(monkeypatch, gain, wrong):
    silu = torch.nn.functional.silu
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x: gain * silu(x))
    with kernels._Comparing(shapes=None) as comparing:
        rowwise.swiglu.pick(tuned_backend())(torch.randn(2, 64, dtype=torch.bfloat16), 9.0)
    assert (comparing.worst["swiglu"] > kernels.TOLERANCE) == wrong


@pytest.mark.usefixtures("on_device")
@pytest.mark.parametrize(("spoiled_entry", "wrong"), [(0, False), (1, True)])
def test_only_the_paddings_recurrent_state_may_be_spoiled(monkeypatch, spoiled_entry, wrong):
    """The chunked kernel runs padding as a request of entry 0, whose state nothing has initialized."""
    right = kda_kernels._readings

    def spoiling(inputs, state, *arguments):
        readings = right(inputs, state, *arguments)
        state.states[spoiled_entry] = torch.nan
        return readings

    monkeypatch.setattr(kda_kernels, "_readings", spoiling)
    layer = Layer(heads=1, entries=2)
    layer.states[0] = 0
    with kernels._Comparing(shapes=None) as comparing:
        layer.run(kda.pick(Backend.TRITON), layer.inputs(2), rows_of([(2, 0)]))
    assert (comparing.worst["kda"] > kernels.TOLERANCE) == wrong


def doubled_counting_launches(x: torch.Tensor, exchange: torch.Tensor) -> torch.Tensor:
    exchange += 1
    return 2 * x


def test_a_kernels_working_memory_is_no_result():
    @op("moe", tuned=doubled_counting_launches, fake=lambda x, _: torch.empty_like(x), mutates=("exchange",))
    def doubled(x: torch.Tensor, exchange: torch.Tensor) -> torch.Tensor:
        return 2 * x

    with kernels._Comparing(shapes=None) as comparing:
        doubled.pick(tuned_backend())(torch.ones(3), torch.zeros(1, dtype=torch.int32))
    assert comparing.worst == {"doubled": 0}
