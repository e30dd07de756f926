"""The demo model's training script: its data, its model against transformers, and its checkpoint."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import GlmMoeDsaConfig, GlmMoeDsaForCausalLM, PreTrainedTokenizerFast

import train_demo
from demo_training import attention, corpus, export
from demo_training.attention import Selection
from demo_training.cleaning import clean
from demo_training.licences import permissive_licence
from demo_training.model import Model
from demo_training.recipe import MAX_FOLDER_BYTES, Recipe, Shape, Stage
from demo_training.tokenizer import SYSTEM_PROMPT, chat_sample, encode_documents, train_tokenizer
from demo_training.training import Trainer, losses

TINY = replace(
    Shape(),
    vocab_size=320,
    hidden_size=32,
    num_attention_heads=2,
    q_lora_rank=16,
    kv_lora_rank=16,
    qk_rope_head_dim=8,
    index_head_dim=16,
    index_topk=8,
    intermediate_size=32,
    moe_intermediate_size=16,
)
QUICK = Recipe(
    stages=(Stage("dense", 0.5, False, 32, 4, 2), Stage("sparse", 0.5, True, 64, 2, 1)),
    rows_per_probe=4,
    evaluation_lengths=(64,),
)
SOURCE = '''# Copyright the authors. MIT licence.

def double(number):
    """Return twice the given number.

    A second paragraph, long enough to count.
    """
    return number + number  # and a long enough line
'''


@pytest.fixture(autouse=True)
def _seed() -> None:
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def full_size(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """An untrained checkpoint of the real shape, with norms and biases moved off values that would hide mistakes."""
    torch.manual_seed(0)
    model = Model(Shape())
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.1 * torch.randn_like(tensor)
    folder = tmp_path_factory.mktemp("full_size")
    export.save_model(model, folder)
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory: pytest.TempPathFactory) -> Path:
    with ThreadPoolExecutor(1) as pool:
        packages = corpus.collect([corpus.standard_library()], 200_000, pool)
        documents = corpus.shuffled_documents(packages, seed=0)
        tokenizer = train_tokenizer(documents, TINY.vocab_size)
        training = encode_documents(tokenizer, documents, pool)
        held_out = encode_documents(tokenizer, [corpus.held_out_texts()[0][:1000]], pool)
    folder = tmp_path_factory.mktemp("trained")
    data = train_demo.Data(packages, tokenizer, training, held_out)
    train_demo.train_and_export(folder, data, 0.5, TINY, QUICK, torch.device("cpu"))
    return folder


def load_in_transformers(folder: Path) -> GlmMoeDsaForCausalLM:
    settings = json.loads((folder / "config.json").read_text())
    del settings["quantization_config"]
    config = GlmMoeDsaConfig(**settings)
    oracle, loading = GlmMoeDsaForCausalLM.from_pretrained(
        None, config=config, state_dict=export.read_weights(folder), dtype=torch.float32, output_loading_info=True
    )
    assert not loading["missing_keys"]
    for layer in oracle.model.layers:  # transformers ignores the configured epsilon in these two norms.
        layer.self_attn.q_a_layernorm.variance_epsilon = config.rms_norm_eps
        layer.self_attn.kv_a_layernorm.variance_epsilon = config.rms_norm_eps
    return oracle


@torch.no_grad()
def test_sparse_logits_match_transformers(full_size: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(attention, "BLOCK_ROWS", 100)
    model = export.load_model(Shape(), full_size)
    tokens = torch.randint(model.shape.vocab_size, (1, 3 * model.shape.index_topk))
    expected = load_in_transformers(full_size)(tokens).logits

    torch.testing.assert_close(model.lm_head(model(tokens, Selection("indexer"))), expected, atol=1e-4, rtol=0)
    assert (model.lm_head(model(tokens, Selection("dense"))) - expected).abs().max() > 1e-2


def test_checkpoint_has_the_published_layout(full_size: Path) -> None:
    tensors = load_file(full_size / "model.safetensors")
    expected = {
        "0.self_attn.kv_a_proj_with_mqa.weight": (torch.float8_e4m3fn, (576, 256)),
        "0.self_attn.kv_a_proj_with_mqa.weight_scale_inv": (torch.float32, (5, 2)),
        "1.mlp.gate.weight": (torch.bfloat16, (8, 256)),
        "1.mlp.gate.e_score_correction_bias": (torch.float32, (8,)),
        "2.self_attn.indexer.weights_proj.weight": (torch.bfloat16, (32, 256)),
        "4.self_attn.indexer.wq_b.weight": (torch.float8_e4m3fn, (4096, 128)),
        "4.mlp.shared_experts.down_proj.weight": (torch.float8_e4m3fn, (256, 128)),
        "4.eh_proj.weight": (torch.bfloat16, (256, 512)),
        "4.shared_head.norm.weight": (torch.bfloat16, (256,)),
    }
    for name, layout in expected.items():
        tensor = tensors[f"model.layers.{name}"]
        assert (tensor.dtype, tensor.shape) == layout, name
    assert {name.split(".")[2] for name in tensors if ".indexer." in name} == {"0", "2", "4"}
    assert export.check_size(full_size) < MAX_FOLDER_BYTES - 200_000  # Room for the tokenizer and the reports.


def test_export_only_rounds_the_weights(tmp_path: Path) -> None:
    model = Model(replace(TINY, intermediate_size=200))
    model.state_dict()["layers.0.mlp.up_proj.weight"][128:] *= 50  # A second block, which needs its own scale.
    export.save_model(model, tmp_path)
    restored = export.load_model(model.shape, tmp_path)
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=1 / 16, atol=1e-4)


@torch.no_grad()
def test_a_draft_step_sees_the_tokens_up_to_its_own_and_no_further() -> None:
    model = Model(TINY).eval()
    tokens = torch.randint(1, TINY.vocab_size, (1, 40))
    edited = tokens.clone()
    edited[0, 30] = 0
    before, after = (
        model.draft(text, model(text, Selection("indexer")), Selection("indexer"), steps=3) for text in (tokens, edited)
    )
    for step in (1, 2, 3):
        changed_rows = (before[step - 1] - after[step - 1])[0].abs().amax(-1) > 1e-5
        assert changed_rows.nonzero()[0] == 30 - step


@pytest.mark.parametrize("stage", QUICK.stages, ids=lambda stage: stage.name)
def test_the_indexer_loss_trains_the_indexers_and_nothing_else(stage: Stage) -> None:
    model = Model(TINY)
    losses(model, torch.randint(TINY.vocab_size, (stage.batch, stage.length + 1)), stage, QUICK)["indexer"].backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is not None) == (".indexer." in name), name


def test_training_learns_a_repeating_text() -> None:
    model, stream, stage = Model(TINY), torch.arange(16).repeat(20), QUICK.stages[1]
    windows = stream[None, : stage.length + 1]
    before = losses(model, windows, stage, QUICK)
    trainer = Trainer(model, stream, QUICK)
    for _ in range(20):
        trainer.step(stage, rate=0.01)
    after = losses(model, windows, stage, QUICK)
    assert after["text"] < before["text"] / 2
    assert after["draft"] < before["draft"] * 0.75


def test_a_run_writes_the_folder_and_its_report(trained: Path) -> None:
    names = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "training.json"}
    names |= {"transformers_scales", "transformers.safetensors.index.json"}
    assert {path.name for path in trained.iterdir()} == names
    report = json.loads((trained / "training.json").read_text())
    assert [stage["stage"] for stage in report["stages"]] == ["dense", "sparse"]
    assert report["corpus"]["packages"][0]["licence"] == "PSF-2.0"
    (result,) = report["held_out"]["results"]
    assert result["loss_by_selection"]["indexer"] == pytest.approx(result["sparse_loss_before_fp8"], rel=0.02)
    assert len(result["argmax_agreement_by_draft_step"]) == 3


def test_the_tokenizer_loads_and_keeps_prompt_boundaries(trained: Path) -> None:
    tokenizer = PreTrainedTokenizerFast.from_pretrained(trained)
    text = "def f(n):\n    return 'é☃'\n"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    for prompt in ("def f(n):", "def f(n):\n", "def f(n):\n    "):
        prefix = tokenizer.encode(prompt)
        assert ids[: len(prefix)] == prefix

    messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": "Add."}]
    rendered = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert rendered == chat_sample("Add.", "", with_system=True)
    stops = json.loads((trained / "config.json").read_text())["eos_token_id"]
    assert tokenizer.encode("<|endoftext|><|user|>") == stops


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("License-Expression: Apache-2.0 OR BSD-2-Clause", "Apache-2.0 OR BSD-2-Clause"),
        ("Classifier: License :: OSI Approved :: MIT License", "MIT License"),
        ("License: BSD", "BSD"),
        ("License-Expression: MIT AND EUPL-1.2", None),
        ("License: MPL-2.0 AND MIT\nClassifier: License :: OSI Approved :: MIT License", None),
        ("License: LGPLv3\nClassifier: License :: OSI Approved :: BSD License", None),
        ("License: UNKNOWN", None),
        ("", None),
    ],
)
def test_only_clearly_permissive_licences_pass(tmp_path: Path, fields: str, expected: str | None) -> None:
    (tmp_path / "METADATA").write_text(f"Name: sample\n{fields}\n")
    assert permissive_licence(PathDistribution(tmp_path)) == expected


def test_cleaning_drops_the_header_and_shortens_docstrings(tmp_path: Path) -> None:
    (tmp_path / "sample.py").write_text(SOURCE)
    document = clean(tmp_path / "sample.py", shorten_docstrings=True)
    assert document is not None
    assert document.text.startswith('def double(number):\n    """Return twice the given number."""\n    return ')
    assert document.chats == [chat_sample("Return twice the given number.", document.text, with_system=False)]


def test_copies_generated_and_copyleft_files_are_left_out(tmp_path: Path) -> None:
    different = SOURCE.replace("number", "quantity")
    sources = [SOURCE, SOURCE + "x = 1\n", "# Generated by a tool.\n" + different, "# GPL-3.0\n" + different]
    for number, source in enumerate(sources):
        (tmp_path / f"{number}.py").write_text(source)
    package = corpus.Package("sample", "1", "MIT", [(path, path.stat().st_size) for path in tmp_path.iterdir()])
    with ThreadPoolExecutor(1) as pool:
        corpus.collect([package], 10_000, pool)
    assert len(package.texts) == 1


def test_held_out_modules_are_not_candidates() -> None:
    stems = {path.stem for path, _ in corpus.standard_library().files}
    assert "heapq" in stems
    assert stems.isdisjoint(corpus.HELD_OUT_MODULES)
