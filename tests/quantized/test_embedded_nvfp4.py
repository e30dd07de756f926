"""The embedded model, quantized to NVFP4 from its FP8 weights with no calibration."""

import ast
import shutil

import pytest
from safetensors.torch import save_file

from demo_training.export import read_weights
from dsa_runtime import Engine, SamplingParams
from dsa_runtime.weights.files import DEMO
from tests.checkpoints import edit_json
from tests.demo import held_out_loss
from tests.engine.test_embedded_model import PROMPT
from tests.marks import slow
from tests.quantized import packers
from tests.quantized.recipes import MODELOPT, ROUTED, quantize
from tests.tensors import on_gpu

MATRICES = {"routed experts": ROUTED, "every MLP and o_proj": r"mlp\..*_proj|o_proj"}


def write_nvfp4(folder, matrices):
    """The other weights are stored in float32, which holds their FP8 values times their scales."""
    stored, _ = quantize(read_weights(DEMO), [(MATRICES[matrices], packers.modelopt_nvfp4)])
    save_file(stored, folder / "model.safetensors")
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(DEMO / name, folder)
    edit_json(folder / "config.json", quantization_config=MODELOPT, transformers_weights=None)
    return {"path": folder}


@pytest.mark.parametrize("device", [slow("cpu"), on_gpu("cuda")])
def test_it_writes_python(tmp_path, device):
    with Engine({"model": write_nvfp4(tmp_path, "every MLP and o_proj"), "device": device}) as engine:
        [output] = engine.generate([PROMPT], SamplingParams(max_tokens=100, stop="\n\n\n"))
        assert (engine.stats()["path"]["graphs"] == "captured") == (device == "cuda")
        assert set(engine.stats()["streams"].values()) <= {1, 2, "not measured"}  # here the indexer is in BF16
    assert output.finish_reason == "stop"
    assert ast.parse(PROMPT + output.text).body[-1].body


@pytest.mark.parametrize("device", [slow("cpu"), on_gpu("cuda")])
def test_it_loses_little(tmp_path, device):
    """With `-s` it prints the losses that profiles/ gives."""

    def loss(model):
        with Engine({"model": model, "device": device, "spec": "none"}) as engine:
            return held_out_loss(engine, windows=16, length=512)

    original = loss({})
    print(f"\nFP8: {original:.3f}")
    for matrices in MATRICES:
        quantized = loss(write_nvfp4(tmp_path, matrices))
        print(f"NVFP4, {matrices}: {quantized:.3f}")
        assert original < quantized < original + 0.1
