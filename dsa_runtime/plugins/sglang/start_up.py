"""Checks SGLang when it loads its plugins, and replaces its ops once a rank has its weights and caches."""

from functools import wraps
from typing import Any

import sglang
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.layers.radix_attention import RadixAttention

from dsa_runtime.plugins import limits
from dsa_runtime.plugins.comparison import Probe, compare, refuse_obstacles, report
from dsa_runtime.plugins.hooks import Hook, check_release, check_signatures
from dsa_runtime.plugins.sglang import obstacles, replacements
from dsa_runtime.plugins.sglang.probes import Probes
from dsa_runtime.plugins.sglang.targets import RELEASES, Targets


def install(wanted: tuple[str, ...]) -> None:
    """Check the release and its signatures, and arrange for the rest to follow at the model's start-up.

    SGLang's own registry of hooks is not used, because it only logs a hook that fails to apply.
    """
    release = check_release("SGLang", sglang.__version__, RELEASES)
    targets = RELEASES[release]
    check_signatures(targets)
    original = targets.start_up.current()

    @wraps(original)
    def start_up(self: Any) -> None:
        original(self)
        if not self.is_draft_worker:  # which starts after the target, in the same process
            replace_ops(self, wanted, release)

    targets.start_up.replace(start_up)


def replace_ops(runner: Any, wanted: tuple[str, ...], release: str) -> None:
    """Replace all the wanted ops in this process, or raise."""
    backend = runner.attn_backend
    modules = list(runner.model.modules())
    indexers = [module for module in modules if isinstance(module, Indexer)]
    if reason := obstacles.server_obstacle(runner, indexers):
        refuse_obstacles({",".join(wanted): reason})
    indexer = indexers[0]
    reasons = {
        "prologue": next(filter(None, map(obstacles.prologue_obstacle, indexers)), None),
        "select": obstacles.select_obstacle(indexer, backend),
        "attend": obstacles.attend_obstacle(backend),
    }
    refuse_obstacles({op: reasons[op] for op in wanted})

    # A layer has two attentions. The absorbed one has a single key head.
    layer = next(
        module
        for module in modules
        if isinstance(module, RadixAttention) and module.layer_id == indexer.layer_id and module.tp_k_head_num == 1
    )
    maker = Probes(backend, indexer, layer)
    with maker.borrowing():
        probes = _probes(maker, wanted, RELEASES[release])
        differences = compare(probes)
    report(f"SGLang {release}", _scopes(backend, probes), differences)


def _probes(maker: Probes, wanted: tuple[str, ...], targets: Targets) -> list[Probe]:
    """The probes of the wanted ops. Only a hook that has a probe is applied."""
    probes = []
    if "prologue" in wanted:
        probes += maker.prologue(Hook(targets.prologue, replacements.prologue))
    if "select" in wanted:
        probes += maker.select(Hook(targets.select, replacements.select))
        probes += maker.select_prefill(Hook(targets.select_prefill, replacements.select_prefill))
    if "attend" in wanted:
        probes += maker.attend(Hook(targets.attend, replacements.attend))
        probes += maker.attend_prefill(Hook(targets.attend_prefill, replacements.attend_prefill))
    return probes


def _scopes(backend: Any, probes: list[Probe]) -> dict[str, str]:
    """The calls that each op takes, in words."""
    heads = backend.num_q_heads
    attend_rows = limits.attend_scope(heads)
    scopes = {
        "prologue": f"decode and verify with up to {limits.PROLOGUE_ROWS} rows",
        "select": "decode and verify",
        "attend": f"decode and verify with {attend_rows}",
    }
    long_prefill = f", and prefill from {limits.PREFILL_ROWS} rows"
    probed_in_prefill = {probe.op for probe in probes if probe.case == "prefill"}
    if "select" in probed_in_prefill:
        scopes["select"] += long_prefill
    if "attend" in probed_in_prefill:
        scopes["attend"] = f"decode, verify and sparse prefill with {attend_rows}"
    elif backend.dsa_prefill_impl == "flashmla_kv" and limits.attend_is_faster(limits.PREFILL_ROWS, heads):
        scopes["attend"] += long_prefill
    return scopes
