"""Collecting permissively licensed Python from the standard library and the installed distributions."""

import platform
import random
import sys
import sysconfig
from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path, PurePath

from demo_training.cleaning import clean
from demo_training.licences import permissive_licence

# Never trained on, so any machine can read held-out Python from its own standard library.
HELD_OUT_MODULES = ("argparse", "calendar", "configparser", "difflib", "smtplib", "tarfile")

# A vendored directory is not covered by its host's metadata; tests and codecs are mostly tables.
VENDORED = ("vendor", "vendored", "vendoring", "third_party", "thirdparty", "extern", "external", "externals", "deps")
SKIPPED_NAMES = frozenset((*HELD_OUT_MODULES, *VENDORED, "test", "tests", "encodings", ".."))

STANDARD_LIBRARY = "Python standard library"
STANDARD_LIBRARY_REPEATS = 3  # It is the plainest Python available.
MAX_PACKAGE_BYTES = 12_000_000
MAX_FILE_BYTES = 300_000
MAX_COPIED_SHARE = 0.5


@dataclass
class Package:
    name: str
    version: str
    licence: str
    files: list[tuple[Path, int]]  # Candidates, with their sizes.
    repeats: int = 1
    texts: list[str] = field(default_factory=list)
    chats: list[str] = field(default_factory=list)

    def credit(self) -> dict[str, str | int]:
        return {
            "name": self.name,
            "version": self.version,
            "licence": self.licence,
            "files": len(self.texts),
            "bytes": sum(len(text.encode()) for text in self.texts),
            "chat_samples": len(self.chats),
            "repeats": self.repeats,
        }


def held_out_texts() -> list[str]:
    root = Path(sysconfig.get_path("stdlib"))
    return [(root / f"{module}.py").read_text(encoding="utf-8") for module in HELD_OUT_MODULES]


def standard_library() -> Package:
    root = Path(sysconfig.get_path("stdlib"))
    # Going by module name leaves out site-packages and whatever the operating system has added.
    paths = [path for name in sys.stdlib_module_names for path in (root / f"{name}.py", *(root / name).rglob("*.py"))]
    files = _candidates(root, (path.relative_to(root) for path in paths))
    return Package(STANDARD_LIBRARY, platform.python_version(), "PSF-2.0", files, STANDARD_LIBRARY_REPEATS)


def installed_packages(pool: Executor) -> list[Package]:
    names = sorted({distribution.name for distribution in metadata.distributions() if distribution.name})
    return [package for package in pool.map(_installed_package, names) if package]


def collect(packages: list[Package], max_bytes: int, pool: Executor) -> list[Package]:
    """Read at most `max_bytes` of source into the packages, and return those that contributed."""
    chosen = _share_out(packages, max_bytes)
    paths = [path for _, path in chosen]
    shorten = [package.name != STANDARD_LIBRARY for package, _ in chosen]
    seen: set[int] = set()
    for (package, _), document in zip(chosen, pool.map(clean, paths, shorten, chunksize=16), strict=True):
        if document and len(document.fingerprints & seen) < MAX_COPIED_SHARE * len(document.fingerprints):
            seen |= document.fingerprints
            package.texts.append(document.text)
            package.chats += document.chats
    return [package for package in packages if package.texts]


def shuffled_documents(packages: list[Package], seed: int) -> list[str]:
    documents = [text for package in packages for text in (package.texts + package.chats) * package.repeats]
    random.Random(seed).shuffle(documents)
    return documents


def _installed_package(name: str) -> Package | None:
    try:
        distribution = metadata.distribution(name)
    except metadata.PackageNotFoundError:  # Its directory is named differently from its metadata.
        return None
    licence = permissive_licence(distribution)
    if licence is None:
        return None
    files = _candidates(Path(str(distribution.locate_file(""))), distribution.files or [])
    return Package(name, distribution.version, licence, files)


def _candidates(root: Path, relative_paths: Iterable[PurePath]) -> list[tuple[Path, int]]:
    paths = sorted(
        root / path
        for path in relative_paths
        if path.suffix == ".py" and SKIPPED_NAMES.isdisjoint(part.strip("_") for part in path.with_suffix("").parts)
    )
    return [(path, size) for path in paths if path.is_file() and (size := path.stat().st_size) <= MAX_FILE_BYTES]


def _share_out(packages: list[Package], max_bytes: int) -> list[tuple[Package, Path]]:
    """Draw from all packages at one pace until the budget is spent, so that no large package dominates."""
    queue = []
    for package in packages:
        drawn = 0
        for path, size in random.Random(package.name).sample(package.files, len(package.files)):
            drawn += size
            if drawn <= MAX_PACKAGE_BYTES * package.repeats:
                queue.append((drawn / package.repeats, package, path, size))
    chosen = []
    for _, package, path, size in sorted(queue, key=lambda entry: entry[0]):
        max_bytes -= size
        if max_bytes < 0:
            break
        chosen.append((package, path))
    return chosen
