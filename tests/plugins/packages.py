"""Makes our plugins visible to an engine, and finds the engines."""

import tomllib
from importlib.machinery import PathFinder
from pathlib import Path

ROOT = Path(__file__).parents[2]


def declare_entry_points(folder):
    """Write what installing this checkout would, so that an engine finds the entry points of today's pyproject.toml."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    info = folder / "dsa_runtime-0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: dsa-runtime\nVersion: 0\n")
    sections = [f"[{group}]\ndsa_runtime = {points['dsa_runtime']}\n" for group, points in groups.items()]
    (info / "entry_points.txt").write_text("".join(sections))
    return folder


def is_installed(module, path):
    """Without importing anything."""
    for name in module.split("."):
        spec = PathFinder.find_spec(name, path)
        if spec is None:
            return False
        path = spec.submodule_search_locations
    return True
