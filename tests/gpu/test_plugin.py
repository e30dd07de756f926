"""The plugin inside all of SGLang, on a rank of GLM-5.2 with random weights. Skipped where SGLang is not installed."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import pytest

from tests.plugins.packages import ROOT, is_installed

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.whole_gpu,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not is_installed("sglang.launch_server", sys.path), reason="SGLang is not installed"),
]

ARMS = "plain", "control", "plugin", "shadowed"
OUR_KERNELS = {"project_kernel", "finish_kernel", "score_kernel", "topk_kernel", "attend_kernel"}
REPLACED = ["fused_q_indexer", "fused_k_indexer", "fp8_paged_mqa_logits", "flash_fwd_splitkv_mla"]
LARGEST_DIFFERENCES = {
    "_fused_q_prepare_and_store": 0.06,
    "_get_topk_paged": 0.005,
    "_get_topk_ragged": 0.005,
    "_forward_flashmla_kv": 0.02,
    "forward_extend": 0.02,
}


def run(arm, spec, folder):
    """What sglang_run.py saw, and what it printed."""
    command = [sys.executable, "-m", "tests.plugins.sglang_run", arm, spec, folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (folder / "seen.json").exists(), done.stderr[-8000:]
    return json.loads((folder / "seen.json").read_text()) | {"printed": done.stderr}


@pytest.fixture(scope="module", params=["none", "mtp"])
def seen(request, tmp_path_factory):
    """seen(arm) is that arm's result. All arms run at once, since SGLang's start-up takes most of their time."""
    with ThreadPoolExecutor(len(ARMS)) as pool:
        runs = {arm: pool.submit(run, arm, request.param, tmp_path_factory.mktemp(arm)) for arm in ARMS}
    return lambda arm: runs[arm].result()


def test_the_graphs_hold_our_kernels_and_not_the_replaced_ones(seen):
    plain, plugin = seen("plain"), seen("plugin")
    assert plugin["printed"].count("DSA_RUNTIME_PLUGIN: replaced") == 3
    assert OUR_KERNELS.issubset(plugin["kernels"]) and OUR_KERNELS.isdisjoint(plain["kernels"])
    for part in REPLACED:
        assert any(part in name for name in plain["kernels"]), plain["kernels"]
        assert not any(part in name for name in plugin["kernels"]), part


def test_each_layer_agrees_on_the_same_inputs(seen):
    calls = seen("shadowed")["calls"]
    for function in LARGEST_DIFFERENCES:
        print(function, "differs by", max((found for name, *_, found in calls if name == function), default=None))
    assert {name for name, *_ in calls} == set(LARGEST_DIFFERENCES)
    assert {layer for name, layer, *_ in calls if name == "_forward_flashmla_kv"} == set(range(7))
    short_prompt = "forward_extend", seen("shadowed")["short_prompt_tokens"]
    assert {layer for name, layer, rows, _ in calls if (name, rows) == short_prompt} >= set(range(7))
    assert [call for call in calls if not call[-1] <= LARGEST_DIFFERENCES[call[0]]] == []


def distance(one, other):
    """The mean difference in logprob, over each text up to the first token in which the two differ."""
    differences = []
    for texts in zip(one["logprobs"], other["logprobs"], strict=True):
        for (logprob, token, _), (other_logprob, other_token, _) in zip(*texts, strict=True):
            if token != other_token:
                break
            differences.append(abs(logprob - other_logprob))
    return mean(differences)


def test_logprobs_are_as_close_as_those_of_two_of_sglangs_backends(seen):
    plain = seen("plain")
    of_plugin = distance(seen("plugin"), plain)
    of_control = distance(seen("control"), plain)
    print(f"mean difference in logprob: {of_plugin:.5f} with the plugin, {of_control:.5f} with another backend")
    # Each distance is a mean of some 2,000 noisy terms, so equal causes can differ by a few percent.
    assert of_plugin <= 1.1 * of_control
