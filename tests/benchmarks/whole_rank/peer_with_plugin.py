"""The same SGLang as in peer.py, with our ops inside it."""

import sys
from unittest.mock import patch

from dsa_runtime.environment import temporary_variables
from tests.benchmarks.whole_rank import peer
from tests.plugins.packages import declare_entry_points


class Rank(peer.Rank):
    """SGLang's scheduler is a spawned process, which takes the variable and `sys.path` from this one."""

    def __init__(self, spec, folder, **options):
        from sglang.srt.plugins import load_plugins

        load_plugins()  # it acts once in a process, so this one stays plain
        path = [str(declare_entry_points(folder)), *sys.path]
        with temporary_variables({"DSA_RUNTIME_PLUGIN": "all"}), patch.object(sys, "path", path):
            super().__init__(spec, folder, **options)
