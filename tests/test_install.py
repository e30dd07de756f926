"""The installed command, away from the source tree. Its dependencies are borrowed from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ["pyproject.toml", "README.md", "conf", "dsa_runtime"]


def run(*command, cwd=None):
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "TRITON_INTERPRET")}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.install
@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_generate_runs_from_an_empty_folder(origin, tmp_path):
    source, home, empty = tmp_path / "source", tmp_path / "venv", tmp_path / "empty"
    source.mkdir(), empty.mkdir(0o555), venv.create(home)
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "--quiet"]
    if origin == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        [target] = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        run(*git, "init"), run(*git, "add", "."), run(*git, "commit", "--no-gpg-sign", "-m", "test")
        target = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", target)
    shutil.rmtree(source)
    # A plain path, so the hooks of this environment's own editable install do not run.
    [packages] = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert str(home) in run(
        home / "bin/python", "-c", "import dsa_runtime.conf as conf; print(conf.__file__)", cwd=empty
    )
    assert run(home / "bin/dsa-runtime", "generate", "--prompt", "import", "sampling.max_tokens=8", cwd=empty).strip()
    read_corpus = "from dsa_runtime.tools.corpus import documents; print(len(documents()))"
    assert run(home / "bin/python", "-c", read_corpus, cwd=empty) == "45\n"
    assert list(empty.iterdir()) == []


def test_every_package_is_listed():
    """One that pyproject.toml leaves out works in a checkout, and is missing from the wheel."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "dsa_runtime").rglob("*.py")}
    assert set(listed) == {".".join(folder.parts) for folder in folders} | {"dsa_runtime.conf"}
