"""The drafts themselves, since correct final tokens cannot reveal a broken drafter."""

import shutil
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from dsa_runtime import Engine, SamplingParams
from dsa_runtime.sampling.sampler import Sampler
from dsa_runtime.speculation.mtp import MtpDrafter
from tests.checkpoints import load_oracle, mtp_config, random_prompts
from tests.demo import tokens_per_round

PROMPTS = random_prompts(14, 58)
PARAMS = [SamplingParams(max_tokens=24, temperature=2, seed=seed) for seed in (1, 2)]
OUTSIDE_THE_BLOCK = ("enorm", "hnorm", "eh_proj", "shared_head")


class MtpOracle:
    """The published formulas around transformers' own decoder layer, with no cache: a draft is one more row."""

    def __init__(self, model, shape):
        self.model, prefix = model, f"model.layers.{model.oracle.config.num_hidden_layers}."
        self.weights = {name.removeprefix(prefix): t for name, t in model.weights.items() if name.startswith(prefix)}
        weights = {
            f"model.layers.0.{name}": t for name, t in self.weights.items() if not name.startswith(OUTSIDE_THE_BLOCK)
        }
        weights |= {name: model.weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
        weights["model.norm.weight"] = self.weights["shared_head.norm.weight"]
        self.block = load_oracle(mtp_config(shape), weights).model
        self.shares = getattr(model.oracle.config, "index_share_for_mtp_iteration", False)

    def merge(self, tokens, states):
        def norm(x, name):
            return F.rms_norm(x, x.shape[1:], self.weights[f"{name}.weight"], self.block.config.rms_norm_eps)

        embedded = self.block.embed_tokens(torch.tensor(tokens))
        return torch.cat([norm(embedded, "enorm"), norm(states, "hnorm")], dim=1) @ self.weights["eh_proj.weight"].T

    @torch.no_grad()
    def logits(self, text, drafts):
        last = len(text) - 2

        def share(module, arguments, selection):
            picks = selection[0, last]
            valid = (picks >= 0) & (picks <= last)  # transformers pads a short row with later positions
            selection[0, last + 1 :] = picks.where(valid, picks[valid][0])
            return selection

        rows = self.merge(text[1:], self.model.oracle.model(torch.tensor([text[:-1]])).last_hidden_state[0])
        indexer = self.block.layers[0].self_attn.indexer
        with indexer.register_forward_hook(lambda *call: share(*call) if self.shares else None):
            for token in (*drafts, None):
                state = self.block(inputs_embeds=rows[None], use_cache=False).last_hidden_state[0, -1:]
                if token is not None:
                    rows = torch.cat([rows, self.merge([token], state)])
        return self.model.oracle.lm_head(state)[0]


@dataclass
class Row:
    """Logits that a request computed after `length` cached tokens, its last token and then `drafts`."""

    request: int
    length: int
    drafts: tuple[int, ...]
    logits: torch.Tensor


def observe(model, spec, monkeypatch, params=PARAMS):
    """Returns the texts, the drafter's rows, the verified rows, and each round's yields."""
    drafted, verified, yields, entries_written = [], [], [], {}
    start, expand, accept = MtpDrafter._start, MtpDrafter._expand, Sampler.accept

    def note(rows, table, entry, drafts, logits):
        rows.append(Row(entry - 1, int(table.lengths[entry]), tuple(drafts), logits.cpu()))

    def on_start(self, entries):
        result = start(self, entries)
        for entry, logits in zip(entries.tolist(), self.sampler.logits(result[0]), strict=True):
            if self.table.running[entry]:
                note(drafted, self.table, entry, (), logits)
        return result

    def on_expand(self, entries, drafts, states, context):
        result = expand(self, entries, drafts, states, context)
        tokens, ancestors = drafts.tokens[-1], drafts.lineages
        first = (len(drafts.tokens) - 1) * tokens.shape[1]
        logits = self.sampler.logits(result[0]).view(*tokens.shape, -1)
        for i, entry in enumerate(entries.tolist()):
            for j, token in enumerate(tokens[i].tolist()):
                entries_written[entry, first + j] = token
                seen = [at for at in range(first + j + 1) if ancestors is None or ancestors[i, j] >> at & 1]
                if self.table.running[entry] and self.table.lengths[entry] + len(seen) < self.table.limits[entry]:
                    note(drafted, self.table, entry, (entries_written[entry, at] for at in seen), logits[i, j])
        return result

    def on_accept(self, states, batch, depth):
        is_in_a_window = (batch.slots >= 0) & (self.table.lengths[batch.requests] > 0)  # and not a prompt's last row
        for row in is_in_a_window.nonzero().flatten().tolist():
            first, entry = row - row % batch.max_query_len, int(batch.requests[row])
            seen = [at for at in range(1, row - first + 1) if batch.ancestors is None or batch.ancestors[row] >> at & 1]
            note(verified, self.table, entry, (int(batch.tokens[first + at]) for at in seen), self.logits(states)[row])
        verdict = accept(self, states, batch, depth)
        if is_in_a_window.sum() == (batch.slots >= 0).sum():
            yields.append([count for count in (verdict.results[..., 0] >= 0).sum(1).tolist() if count])
        return verdict

    with monkeypatch.context() as patch, model.engine(*spec.split(), "scheduler.chunk_tokens=40") as engine:
        patch.setattr(MtpDrafter, "_start", on_start)
        patch.setattr(MtpDrafter, "_expand", on_expand)
        patch.setattr(Sampler, "accept", on_accept)
        outputs = engine.generate(PROMPTS, params)
    return [prompt + out.token_ids for prompt, out in zip(PROMPTS, outputs, strict=True)], drafted, verified, yields


@pytest.mark.parametrize("spec", ["spec=mtp", "spec=tree spec.branching=2 spec.rows=8"])
@pytest.mark.parametrize(("shape", "fp8"), [("glm", True), ("deepseek", False)])
def test_draft_and_verify_logits_match_the_oracles(checkpoint, shape, fp8, spec, monkeypatch):
    model = checkpoint(shape, fp8, True)
    oracle, (texts, drafted, verified, yields) = MtpOracle(model, shape), observe(model, spec, monkeypatch)
    assert oracle.shares == (shape == "glm")
    # Rounds in which the requests accept different numbers of drafts, so that each must carry on its own row.
    uneven = {tuple(sorted(counts)) for counts in yields[:-2] if len(set(counts)) > 1}
    assert uneven if "tree" in spec else (1, 3) in uneven
    assert {len(row.drafts) for row in drafted} == {0, 1, 2}
    for row in drafted:
        expected = oracle.logits(texts[row.request][: row.length + 1], row.drafts)
        torch.testing.assert_close(row.logits, expected, atol=1e-3, rtol=0)
    for row in verified:
        expected = model.logprobs([*texts[row.request][: row.length + 1], *row.drafts])[-1]
        torch.testing.assert_close(row.logits.log_softmax(0), expected, atol=1e-3, rtol=0)


def test_a_tree_holds_the_likeliest_paths(checkpoint, monkeypatch):
    greedy = SamplingParams(max_tokens=20)
    _, drafted, verified, _ = observe(checkpoint("glm", False, True), "spec=tree spec.rows=9", monkeypatch, greedy)
    for key in {(row.request, row.length) for row in verified if row.length < len(PROMPTS[row.request]) + 8}:
        chances, expanded = {(): 0.0}, [row for row in drafted if (row.request, row.length) == key]
        for row in expanded:
            best = row.logits.log_softmax(0).topk(3)
            for token, chance in zip(best.indices.tolist(), best.values.tolist(), strict=True):
                chances[(*row.drafts, token)] = chances[row.drafts] + chance
        ranked = sorted(chances, key=chances.get, reverse=True)
        assert {row.drafts for row in verified if (row.request, row.length) == key} == set(ranked[:9])
        assert {row.drafts for row in expanded if len(row.drafts) == 2} == set([p for p in ranked if len(p) == 2][:3])


def test_drafts_move_with_the_mtp_indexers_weights(checkpoint, tmp_path, monkeypatch):
    model = checkpoint("glm", False, True)
    changed = replace(model, folder=shutil.copytree(model.folder, tmp_path / "model"))
    tensors = load_file(model.folder / "mtp.safetensors")
    name = "model.layers.5.self_attn.indexer.weights_proj.weight"
    save_file(tensors | {name: -tensors[name]}, changed.folder / "mtp.safetensors")
    (texts, before, *_), (same_texts, after, *_) = (observe(m, "spec=mtp", monkeypatch) for m in (model, changed))
    first = (next(row for row in rows if row.request == 1).logits for rows in (before, after))
    assert texts == same_texts
    assert torch.dist(*first) > 0.5


@pytest.mark.slow
def test_the_tuned_kernels_run_a_whole_round(checkpoint):
    spec = "spec=tree spec.steps=2 spec.branching=2 spec.rows=4"
    model, [prompt] = checkpoint("tuned", True, True), random_prompts(20)
    params = SamplingParams(max_tokens=6, temperature=0.4, seed=1, logprobs=True)
    with model.engine(*spec.split(), "model.dtype=bfloat16", "kernels=tuned", "scheduler.max_requests=1") as engine:
        [output] = engine.generate([prompt], params)
    tokens = torch.tensor(output.token_ids)
    expected = model.logprobs(prompt + output.token_ids[:-1])[19:].gather(1, tokens[:, None])[:, 0]
    assert (torch.tensor(output.logprobs) - expected).abs().mean() < 0.06
    assert output.rounds < 5


@pytest.mark.slow
def test_the_embedded_model_yields_enough():
    yields = {}
    for spec in ("mtp", "tree"):
        with Engine.from_overrides([f"spec={spec}", "spec.steps=3"]) as engine:
            yields[spec] = tokens_per_round(engine, prompts=8, length=160)
    assert 1.8 <= yields["mtp"] < yields["tree"]
