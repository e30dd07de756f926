"""A weight format that the runtime does not have, added as docs/extending.md says."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

from dsa_runtime import DsaError, Engine, SamplingParams
from dsa_runtime.config import quantization
from dsa_runtime.config.architectures import parse_shapes
from dsa_runtime.memory.ledger import Ledger
from dsa_runtime.parallel.layout import Layout
from dsa_runtime.weights import formats
from dsa_runtime.weights.files import Source, read_json
from dsa_runtime.weights.formats.base import InputFormat, StoredTensor, WeightFormat
from dsa_runtime.weights.loader import Weights
from dsa_runtime.weights.shards import Shards
from dsa_runtime.weights.sliced import Sliced
from tests.checkpoints import random_prompts

CPU = torch.device("cpu")
GROUP = 32
DENSE = "model.layers.0.mlp.down_proj.weight"  # 512 columns
EXPERT = "model.layers.1.mlp.experts.0.down_proj.weight"  # 200 columns


class Int4(WeightFormat):
    """Two values in a byte, with a power of two for every 32 of a row. It has no ops."""

    name = "INT4"
    stored = (
        StoredTensor("", ("U8",), torch.uint8, covers=(1, 2)),
        StoredTensor("_scale", ("U8",), torch.uint8, covers=(1, GROUP)),
    )
    input_format = InputFormat.PLAIN

    def recognizes(self, name, file_types):
        return file_types.get(name) == "U8"

    def runs_in(self, dtype):
        return dtype == torch.bfloat16

    def dequantize(self, tensors, device):
        packed, exponents = tensors
        values = torch.stack([packed & 15, packed >> 4], dim=2).flatten(1).float() - 8
        return values * 2 ** -exponents.float().repeat_interleave(GROUP, dim=1)[:, : values.shape[1]]

    def op_arguments(self, tensors):
        return tuple(tensors)

    def from_noise(self, name, shape, noise):
        raise NotImplementedError


@pytest.fixture
def int4(monkeypatch):
    for key in (quantization.MODELOPT_NVFP4, quantization.QUARK_MXFP4):  # whose values have the same name and type
        monkeypatch.delitem(formats.QUANTIZED, key)
    monkeypatch.setitem(formats.QUANTIZED, "int4", Int4())
    return formats.QUANTIZED["int4"]


@pytest.fixture
def tensors(checkpoint):
    """Two sets of tensors that mean the same: with random MLPs in INT4, and in float32."""
    plain = {name: tensor.clone() for name, tensor in checkpoint("sharded").weights.items()}
    packed = dict(plain)
    for name in plain:
        if ".mlp." in name and name.endswith("_proj.weight"):
            rows, columns = plain[name].shape
            codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
            exponents = torch.randint(5, 8, (rows, -(-columns // GROUP)), dtype=torch.uint8)
            packed[name] = codes[:, 0::2] + 16 * codes[:, 1::2]
            packed[f"{name}_scale"] = exponents
            plain[name] = (codes - 8.0) / 2.0 ** exponents[:, torch.arange(columns) // GROUP]
    return packed, plain


@pytest.fixture
def write(checkpoint, tmp_path):
    def write(name, tensors):
        folder = tmp_path / name
        folder.mkdir()
        shutil.copy(checkpoint("sharded").folder / "config.json", folder)
        save_file(tensors, folder / "model.safetensors")
        return folder

    return write


def run(folder):
    with Engine({"model": {"path": folder, "dtype": "float32"}}) as engine:
        return engine.generate(random_prompts(10), SamplingParams(max_tokens=1, prompt_logprobs=True))


def test_a_model_loads_dequantized(int4, tensors, write):
    packed, plain = tensors
    assert run(write("packed", packed)) == run(write("plain", plain))


def test_an_indexer_dequantizes_a_format_that_its_ops_do_not_take(int4, tensors, write):
    _, plain = tensors
    name = "model.layers.0.self_attn.indexer.wq_b.weight"
    rows, columns = plain[name].shape
    plain[name] = torch.full((rows, columns // 2), 0xAA, dtype=torch.uint8)  # each value is 10 - 8
    plain[f"{name}_scale"] = torch.full((rows, -(-columns // GROUP)), 3, dtype=torch.uint8)
    with Engine({"model": {"path": write("packed", plain), "dtype": "bfloat16"}}) as engine:
        weight = engine._core.runner.model.layers[0].attention.indexer.prologue.query.weight
        assert weight.shape == (rows, columns) and (weight == 2 / 2**3).all()


def test_a_missing_scale_is_named(int4, tensors, write):
    packed, _ = tensors
    del packed[f"{EXPERT}_scale"]
    with pytest.raises(DsaError, match=f"{EXPERT}_scale is missing, and the INT4 weight means nothing"):
        run(write("packed", packed))


@pytest.mark.parametrize(("name", "keeps_format"), [(DENSE, True), (EXPERT, False)], ids=["aligned", "unaligned"])
def test_every_rank_loads_its_slice(int4, tensors, write, name, keeps_format):
    packed, plain = tensors
    folder = write("packed", packed)
    shapes = parse_shapes(read_json(folder / "config.json"))
    shards = Shards(Source("packed", shapes, folder))
    for rank, expected in enumerate(plain[name].chunk(4, dim=1)):
        weights = Weights(Sliced(shards, Layout(tp=4, rank=rank), shapes), Ledger(CPU), torch.bfloat16)
        matrix = weights.matrix([(name, len(expected))], expected.shape[1])
        weights.load()
        assert (matrix.format is int4) == keeps_format
        assert torch.equal(matrix.format.dequantize(matrix.arguments, CPU).float(), expected)
