"""What the commands give back, and the one folder that they may write to."""

import json
import math
import platform
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

from dsa_runtime.errors import DsaError

FORMAT = 1  # of every JSON object that the commands write
EXIT_CODES = {"promote": 0, "hold": 3, "reject": 4}


@dataclass(frozen=True)
class Result:
    """What a tool found."""

    data: dict[str, Any]  # for --json and --out
    text: str  # for a reader
    code: int = 0  # the command's exit code


def decide(statuses: Collection[str], unsettled: str) -> tuple[str, str | None]:
    """The verdict, and the status that gave it. A failure rejects; failing that, an `unsettled` status holds."""
    if "fail" in statuses:
        return "reject", "fail"
    return ("hold", unsettled) if unsettled in statuses else ("promote", None)


def to_json(data: Mapping[str, Any]) -> str:
    """One line of JSON, marked with the format. A number that is not finite becomes null, which JSON can hold."""

    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps({"format": FORMAT, **plain(data)})


def table(rows: Iterable[Sequence[object]], headers: Sequence[str] = (), left: int = 1) -> str:
    """A table as text. The first `left` columns are aligned to the left, and the others, of figures, to the right."""
    cells = [["" if cell is None else str(cell) for cell in row] for row in rows]
    alignments = None
    if cells:
        alignments = ["left" if column < left else "right" for column in range(len(cells[0]))]
    return tabulate(cells, headers, "simple" if headers else "plain", disable_numparse=True, colalign=alignments)


def memory_table(phases: Mapping[str, Mapping[str, Any]]) -> str:
    """The memory ledger's readings in MiB, with a column for each phase and a line for each owner and total."""

    def row(name: str, counts: Iterable[int | None]) -> list[str | None]:
        return [name, *(None if count is None else f"{count / 2**20:,.1f}" for count in counts)]

    readings = list(phases.values())
    rows = [row(owner, (reading["owners"].get(owner) for reading in readings)) for owner in readings[-1]["owners"]]
    for total in ("ledger", "allocated", "reserved", "driver", "unexplained"):
        if readings[-1][total] is not None:
            rows.append(row(total.capitalize(), (reading[total] for reading in readings)))
    return table(rows, ["MiB", *phases])


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in ("dsa-runtime", "torch", "triton", "transformers", "cuda-bindings"):
        try:
            found[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            found[name] = "not installed"
    return found | {"CUDA": torch.version.cuda or "none"}


def prepare_folder(path: Path, files: Iterable[str]) -> None:
    """Make the folder for --out. Refuse now, before any work, if `files` cannot be written or would replace others."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise DsaError(f"--out cannot write to {path}: {cause}. Name another folder.") from error
    for name in files:
        if (path / name).exists():
            raise DsaError(f"--out would overwrite {path / name}. Name another folder, or remove that file.")
