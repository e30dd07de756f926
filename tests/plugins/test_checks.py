"""What both plugins share, without either engine."""

import os
import subprocess
import sys
from types import ModuleType

import pytest
import torch

from dsa_runtime import DsaError, plugins
from dsa_runtime.plugins.comparison import Probe, compare, refuse_obstacles
from dsa_runtime.plugins.hooks import Hook, Target, check_release, check_signatures
from dsa_runtime.plugins.selection import select_windows
from tests.ops.test_select import Case
from tests.plugins.packages import ROOT, declare_entry_points
from tests.tensors import ints

ENTER_AS_AN_ENGINE_WOULD = """
import sys
from importlib.metadata import entry_points

points = [entry_points(group=group)["dsa_runtime"] for group in ("sglang.srt.plugins", "vllm.general_plugins")]
before = set(sys.modules)
for point in points:
    point.load()()
print(*sorted(name for name in set(sys.modules) - before if name.split(".")[0] not in sys.stdlib_module_names))
"""


@pytest.fixture
def target(monkeypatch):
    """An engine's function, which returns its argument."""
    engine = ModuleType("engine")
    engine.work = lambda value, option=None: value
    monkeypatch.setitem(sys.modules, "engine", engine)
    return Target("engine", "work", "value option")


def test_unset_the_entry_points_import_nothing_heavy(tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "DSA_RUNTIME_PLUGIN"}
    environment["PYTHONPATH"] = os.pathsep.join([str(declare_entry_points(tmp_path)), str(ROOT)])
    printed = subprocess.check_output([sys.executable, "-c", ENTER_AS_AN_ENGINE_WOULD], env=environment, text=True)
    assert printed.split() == ["dsa_runtime", "dsa_runtime.errors", "dsa_runtime.plugins"]


@pytest.mark.parametrize(
    ("load", "value", "cause"),
    [
        (plugins.load_sglang, "1", "'1' is no op .* prologue,select,attend"),
        (plugins.load_sglang, "select,", "'' is no op"),
        (plugins.load_vllm, "prologue", "'prologue' is no op .* some of select,attend"),
        (plugins.load_sglang, "attend, select", "could not be loaded: ModuleNotFoundError"),
    ],
)
def test_a_failure_to_load_ends_the_process(monkeypatch, load, value, cause):
    monkeypatch.setitem(sys.modules, "sglang", None)
    monkeypatch.setenv("DSA_RUNTIME_PLUGIN", value)
    with pytest.raises(SystemExit, match=f"DSA_RUNTIME_PLUGIN: .*{cause}"):
        load()


def test_releases():
    assert check_release("vLLM", "0.36.0+cu130", ["0.36.0"]) == "0.36.0"
    with pytest.raises(DsaError, match=r"but this is 0.36.0rc1"):
        check_release("vLLM", "0.36.0rc1", ["0.36.0"])


def test_signatures(target):
    check_signatures([target])
    with pytest.raises(
        DsaError, match=r"engine.work takes \(value, option\), but the plugin expects \(option, value\)"
    ):
        check_signatures([Target("engine", "work", "option value")])
    with pytest.raises(DsaError, match=r"engine.gone cannot be found"):
        check_signatures([Target("engine", "gone", "")])


def test_a_hook_leaves_what_its_replacement_declines(target):
    Hook(target, lambda call: "ours" if call.option else None).apply()
    assert [target.current()("theirs"), target.current()("theirs", option=True)] == ["theirs", "ours"]
    assert target.current()("theirs", True) == "ours"


def run_comparison(target, op, theirs, ours):
    hook = Hook(target, lambda call: ours)
    return compare([Probe(op, "decode", hook, lambda: [target.current()(theirs)])])


def test_selections_are_compared_without_their_order(target):
    theirs = torch.arange(400).view(2, 200)
    ours = theirs.flip(1)
    ours[1, 0] = 999
    assert run_comparison(target, "select", theirs, ours) == {"select": pytest.approx(1 / 200)}


@pytest.mark.parametrize(
    ("op", "theirs", "ours", "cause"),
    [
        ("select", ints([[1, 2, 3, 4]]), ints([[1, 2, -1, -1]]), "by 0.5 "),
        ("select", ints([[1, 2, -1, -1]]), ints([[1, 2, 3, -1]]), "by 0.5 "),
        ("attend", torch.ones(2, 4), torch.full((2, 4), 1.1), "by 0.1 "),
        ("attend", torch.ones(2, 4), torch.full((2, 4), torch.nan), "by nan "),
        ("attend", torch.ones(2, 4), torch.ones(2, 1, 4), "by inf "),
        ("attend", torch.ones(2, 4), None, "engine.work did not reach our attend"),
    ],
)
def test_a_difference_stops_start_up(target, op, theirs, ours, cause):
    with pytest.raises(DsaError, match=cause):
        run_comparison(target, op, theirs, ours)


def test_an_obstacle_names_the_ops_that_remain():
    refuse_obstacles({"select": None})
    with pytest.raises(DsaError, match=r"attend cannot be replaced: too wide. Set DSA_RUNTIME_PLUGIN=select to"):
        refuse_obstacles({"select": None, "attend": "too wide"})


@pytest.mark.usefixtures("on_device")
def test_equal_windows_find_their_requests():
    case = Case([(3, 200), (3, 70)])
    case.check(select_windows(case.queries, case.gates, case.cache, case.table, case.prefix, 48), 48)
