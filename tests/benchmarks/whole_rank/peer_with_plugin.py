"""The same SGLang as in peer.py, with our ops inside it."""

import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from dsa_runtime.environment import temporary_variables
from tests.benchmarks.whole_rank import peer
from tests.plugins.packages import declare_entry_points


def run_switchable_scheduler(switch, *arguments, **keywords):
    """A scheduler that runs its batches without the plugin's hooks while the file `switch` exists.

    Captured graphs keep our kernels, so only prompts are affected.
    """
    from sglang.srt.managers.scheduler import Scheduler

    from dsa_runtime.plugins.hooks import Hook

    apply, run_batch = Hook.apply, Scheduler.run_batch
    functions = []  # a target, its function with the hook, and SGLang's own

    def apply_and_remember(hook):
        original = hook.target.current()
        apply(hook)
        functions.append((hook.target, hook.target.current(), original))

    def switch_and_run(*arguments, **keywords):
        assert functions, "the plugin has applied no hook"
        is_plain = switch.exists()
        for target, hooked, original in functions:
            wanted = original if is_plain else hooked
            if target.current() is not wanted:  # changing a class empties the interpreter's caches for it
                target.replace(wanted)
        return run_batch(*arguments, **keywords)

    Hook.apply, Scheduler.run_batch = apply_and_remember, switch_and_run
    peer.run_scheduler(*arguments, **keywords)


class PluginRank(peer.Rank):
    """SGLang's scheduler is a spawned process, which takes the variable and `sys.path` from this one."""

    def __init__(self, spec, folder, **options):
        from sglang.srt.plugins import load_plugins

        load_plugins()  # it acts once in a process, so this one stays plain
        path = [str(declare_entry_points(folder)), *sys.path]
        with temporary_variables({"DSA_RUNTIME_PLUGIN": "all"}), patch.object(sys, "path", path):
            super().__init__(spec, folder, **options)


class Rank(PluginRank):
    """The benchmark's engine. It can also compute a prompt as plain SGLang does."""

    def __init__(self, spec, folder, **options):
        self._switch = folder / "plain"
        super().__init__(spec, folder, scheduler=partial(run_switchable_scheduler, self._switch), **options)

    @contextmanager
    def without_hooks(self):
        self._switch.touch()
        try:
            yield
        finally:
            self._switch.unlink()
