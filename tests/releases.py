"""Several releases of SGLang in one process.

SGLANG_RELEASES holds folders, each with a release's `sglang` package and named for it, separated as in PATH. Without
it the installed one is used.
"""

import importlib
import os
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import pytest

_modules = defaultdict(dict)  # by release, while it is not in use


def releases():
    """Each one's folder by its name."""
    folders = [Path(folder) for folder in os.environ.get("SGLANG_RELEASES", "").split(os.pathsep) if folder]
    return {folder.name: [str(folder)] for folder in folders} or {"sglang": []}


@contextmanager
def using(release):
    """`import sglang` means that release, also for the imports that its kernels make when they are first called."""
    path = sys.path[:]
    sys.path[:0] = releases().get(release, [])
    sys.modules.update(_modules[release])
    try:
        yield
    finally:
        sys.path[:] = path
        _modules[release] = {
            name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] == "sglang"
        }


def find(peer, *places):
    """The first of the "module:name" places that exists, since SGLang's releases move their kernels."""
    for place in places:
        module, _, name = place.partition(":")
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError):
            continue
    pytest.skip(f"{peer} is not installed")
