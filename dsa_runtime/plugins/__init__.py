"""Our ops inside SGLang and vLLM. docs/plugins.md is the manual.

In this package, the engine is one of those two. Each of its processes imports this module and calls an entry point,
so the module imports nothing more until it is asked to.
"""

import os
from importlib import import_module

from dsa_runtime.errors import DsaError

VARIABLE = "DSA_RUNTIME_PLUGIN"
SGLANG_OPS = ("prologue", "select", "attend")
VLLM_OPS = ("select", "attend")  # vLLM fuses the prologue with its attention's norms, so it keeps that


def load_sglang() -> None:
    """The entry point in `sglang.srt.plugins`."""
    _load("dsa_runtime.plugins.sglang.start_up", SGLANG_OPS)


def load_vllm() -> None:
    """The entry point in `vllm.general_plugins`."""
    _load("dsa_runtime.plugins.vllm.start_up", VLLM_OPS)


def _load(module: str, offered: tuple[str, ...]) -> None:
    value = os.environ.get(VARIABLE, "").strip()
    if not value:
        return
    # SGLang would log an Exception and carry on without us. It lets a SystemExit through.
    try:
        wanted = _wanted_ops(value, offered)
        import_module(module).install(wanted)
    except DsaError as error:
        raise SystemExit(f"{VARIABLE}: {error}") from error
    except Exception as error:
        raise SystemExit(f"{VARIABLE}: the plugin could not be loaded: {type(error).__name__}: {error}") from error


def _wanted_ops(value: str, offered: tuple[str, ...]) -> tuple[str, ...]:
    """The ops that the variable's value names, in the order in which they run."""
    if value == "all":
        return offered
    names = [name.strip() for name in value.split(",")]
    for name in names:
        if name not in offered:
            raise DsaError(
                f"{name!r} is no op that this engine's plugin replaces. Use all, or some of {','.join(offered)}."
            )
    return tuple(op for op in offered if op in names)
