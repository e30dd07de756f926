"""How much a round drafts. The scheduler, the sizing and the drafters all read it from here."""

from dataclasses import dataclass, replace

from dsa_runtime.config.settings import MAX_ROWS, SpecSettings
from dsa_runtime.errors import DsaError

DEFAULT_STEPS = 3
MAX_MTP_STEPS = 7
DEFAULT_BRANCHING = 3
DEFAULT_BLOCK = 7
DEFAULT_CALIBRATION_SECONDS = 5.0
WIDTHS = 2, 3, 4, 6, 8, 12  # that a calibrated budget chooses from, besides full windows


@dataclass(frozen=True)
class SpeculativeConfig:
    """A drafter's name, and the sizes of its rounds. The defaults are those of plain decoding."""

    method: str = "none"
    depth: int = 0  # the most drafts that a round can accept for one request
    branching: int = 1
    rows: int = 1  # of a request's full verify window: its last token, and the drafts
    block: int = 0  # the rows of a block drafter's own pass
    # If windows are sized by confidence: the rows of a round for each request on average, each with its own graphs.
    widths: tuple[int, ...] = ()
    calibration_s: float | None = None  # if the host chooses among the widths

    @property
    def calibrates(self) -> bool:
        return self.calibration_s is not None

    @property
    def sizing(self) -> str:
        """What `spec.windows` has become."""
        if self.widths:
            return "confidence"
        return "equal" if self.depth < self.block else "full"

    @property
    def uses_mtp(self) -> bool:
        return self.method in ("mtp", "tree")

    @property
    def reach(self) -> int:
        """The slots past a request's length that a round may write, in the model's caches or the drafter's."""
        return max(self.rows, (self.depth - 1) * self.branching)

    @property
    def widest_pass(self) -> int:
        """The most rows that a request has in any pass of a round, the model's or the drafter's."""
        return max(self.rows, self.branching, self.block)

    def __str__(self) -> str:
        if self.method == "tree":
            return f"tree, depth {self.depth}, branching {self.branching}, {self.rows} rows"
        if self.block:
            return f"{self.method}, block {self.block}, {self._describe_windows()}"
        return f"{self.method}, depth {self.depth}" if self.depth else "none"

    def _describe_windows(self) -> str:
        if self.calibrates:
            return "windows by confidence, calibrated"
        if self.widths:
            return f"windows by confidence, {self.widths[0]} rows a request"
        return f"windows of {self.rows} rows" if self.sizing == "equal" else "full windows"


def resolve_block_drafting(spec: SpecSettings, trained_block: int, on_gpu: bool) -> SpeculativeConfig:
    """For `spec=dspark`, with a drafter that was trained on blocks of `trained_block` drafts."""
    block = spec.steps or min(trained_block, DEFAULT_BLOCK)
    if spec.branching is not None:
        raise DsaError("spec.branching shapes a tree, but spec is dspark. Leave it out.")
    if block > trained_block:
        raise DsaError(f"spec.steps={block} exceeds the drafter's block_size of {trained_block} drafts. Lower it.")
    if spec.rows is not None and spec.rows > block + 1:
        raise DsaError(f"spec.rows must be at most {block + 1} for a block of {block} drafts, not {spec.rows}.")

    sizing = spec.windows
    if sizing == "auto":
        sizing = "confidence" if on_gpu or spec.rows else "full"
    if sizing == "equal" and spec.rows is None:
        raise DsaError("spec.windows=equal needs spec.rows.")
    if sizing == "full" and spec.rows is not None:
        raise DsaError("spec.windows=full takes no spec.rows.")

    full = SpeculativeConfig("dspark", depth=block, rows=block + 1, block=block)
    if sizing == "confidence" and spec.rows is None:
        widths = *(width for width in WIDTHS if width <= block), full.rows
        seconds = DEFAULT_CALIBRATION_SECONDS if spec.calibration_s is None else spec.calibration_s
        return replace(full, widths=widths, calibration_s=seconds)
    if spec.calibration_s is not None:
        raise DsaError("spec.calibration_s is for spec.windows=confidence without spec.rows. Leave it out.")
    if spec.rows is None:
        return full
    if sizing == "confidence":
        return replace(full, widths=(spec.rows,))
    return replace(full, depth=spec.rows - 1, rows=spec.rows)


def resolve_mtp_drafting(spec: SpecSettings, has_mtp: bool) -> SpeculativeConfig:
    """For every `spec` but `dspark`."""
    if spec.method == "none":  # it ignores the other settings, so that one sweep can compare it with a drafter
        return SpeculativeConfig()
    _refuse_other_drafters_settings(spec)
    if not has_mtp:
        if spec.method == "auto" and spec.steps is None:
            return SpeculativeConfig()
        asked = "spec.steps" if spec.method == "auto" else f"spec={spec.method}"
        raise DsaError(f"{asked} needs the checkpoint's MTP layer, and it has no weights for one. Use spec=none.")

    depth = spec.steps or DEFAULT_STEPS
    if depth > MAX_MTP_STEPS:
        raise DsaError(f"spec.steps must be between 1 and {MAX_MTP_STEPS} for the MTP layer, not {depth}.")
    if spec.method != "tree":
        return SpeculativeConfig("mtp", depth, rows=depth + 1)

    branching = spec.branching or DEFAULT_BRANCHING
    nodes = 1 + branching + (depth - 1) * branching**2  # each level expands its best `branching` nodes
    most_rows = min(nodes, MAX_ROWS)
    rows = spec.rows or min(3 * (depth + 1), most_rows)
    if not depth < rows <= most_rows:
        raise DsaError(
            f"spec.rows must be between {depth + 1} and {most_rows} for spec.steps={depth} and "
            f"spec.branching={branching}, not {rows}."
        )
    return SpeculativeConfig("tree", depth, branching, rows)


def _refuse_other_drafters_settings(spec: SpecSettings) -> None:
    for key, default in {"path": None, "revision": None, "windows": "auto", "calibration_s": None}.items():
        if getattr(spec, key) != default:
            raise DsaError(f"spec.{key} is for DSpark, but spec is {spec.method}. Add spec=dspark.")
    for key in "branching", "rows":
        if getattr(spec, key) is not None and spec.method != "tree":
            raise DsaError(f"spec.{key} shapes a tree, but spec is {spec.method}. Add spec=tree.")
