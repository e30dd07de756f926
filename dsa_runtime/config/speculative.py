"""How much a round drafts. The scheduler, the sizing and the drafters all read it from here."""

from dataclasses import dataclass

from dsa_runtime.config.settings import MAX_ROWS, SpecSettings
from dsa_runtime.errors import DsaError

STEPS, BRANCHING, MAX_MTP_STEPS = 3, 3, 7
BLOCK, CALIBRATION_SECONDS = 7, 5.0
WIDTHS = 2, 3, 4, 6, 8, 12  # that a calibrated budget chooses from, besides full windows


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str = "none"
    depth: int = 0  # the most drafts that a round can accept for one request
    branching: int = 1
    rows: int = 1  # verified for each request: its last token, and the drafts
    block: int = 0  # the rows of DSpark's own pass
    # If windows are sized by confidence: the rows of a round for each request on average, each with its own graphs.
    widths: tuple[int, ...] = ()
    calibration_s: float | None = None  # if the host chooses among the widths

    @property
    def calibrates(self) -> bool:
        return self.calibration_s is not None

    @property
    def sizing(self) -> str:
        return "confidence" if self.widths else "equal" if self.depth < self.block else "full"

    @property
    def uses_mtp(self) -> bool:
        return self.method in ("mtp", "tree")

    @property
    def reach(self) -> int:
        """The cache entries past a request's length that a round may write, in the model's caches or the drafter's."""
        return max(self.rows, (self.depth - 1) * self.branching)

    def __str__(self) -> str:
        if self.method == "tree":
            return f"tree, depth {self.depth}, branching {self.branching}, {self.rows} rows"
        if self.method == "dspark":
            budget = "calibrated" if self.calibrates else f"{min(self.widths, default=0)} rows a request"
            kinds = {"confidence": f"windows by confidence, {budget}", "equal": f"windows of {self.rows} rows"}
            return f"dspark, block {self.block}, {kinds.get(self.sizing, 'full windows')}"
        return f"{self.method}, depth {self.depth}" if self.depth else "none"


def resolve_block(spec: SpecSettings, trained: int, on_gpu: bool) -> SpeculativeConfig:
    """DSpark's window, for a drafter whose block has `trained` rows."""
    if spec.branching is not None:
        raise DsaError("spec.branching shapes a tree, but spec is dspark. Leave it out.")
    if (block := spec.steps or min(trained, BLOCK)) > trained:
        raise DsaError(f"spec.steps={block} exceeds the drafter's block_size of {trained}. Lower it.")
    if spec.rows is not None and spec.rows > block + 1:
        raise DsaError(f"spec.rows must be at most {block + 1} for a block of {block} drafts, not {spec.rows}.")
    sizing = spec.windows if spec.windows != "auto" else "confidence" if on_gpu or spec.rows else "full"
    if (sizing, spec.rows is None) in (("equal", True), ("full", False)):
        raise DsaError(f"spec.windows={sizing} {'needs' if sizing == 'equal' else 'takes no'} spec.rows.")
    if sizing == "confidence" and spec.rows is None:
        widths = *(width for width in WIDTHS if width <= block), block + 1
        seconds = CALIBRATION_SECONDS if spec.calibration_s is None else spec.calibration_s
        return SpeculativeConfig("dspark", block, 1, block + 1, block, widths, seconds)
    if spec.calibration_s is not None:
        raise DsaError("spec.calibration_s is for spec.windows=confidence without spec.rows. Leave it out.")
    rows = spec.rows or block + 1
    if sizing == "confidence":
        return SpeculativeConfig("dspark", block, 1, block + 1, block, (rows,))
    return SpeculativeConfig("dspark", rows - 1, 1, rows, block)


def resolve_window(spec: SpecSettings, has_mtp: bool) -> SpeculativeConfig:
    # Plain decoding ignores the other settings, so that one sweep can compare it with a drafter.
    if spec.method == "none":
        return SpeculativeConfig()
    for key, default in (("path", None), ("revision", None), ("windows", "auto"), ("calibration_s", None)):
        if getattr(spec, key) != default:
            raise DsaError(f"spec.{key} is for DSpark, but spec is {spec.method}. Add spec=dspark.")
    for key, value in (("branching", spec.branching), ("rows", spec.rows)):
        if value is not None and spec.method != "tree":
            raise DsaError(f"spec.{key} shapes a tree, but spec is {spec.method}. Add spec=tree.")
    if spec.method == "auto" and spec.steps is None and not has_mtp:
        return SpeculativeConfig()
    if not has_mtp:
        asked = "spec.steps" if spec.method == "auto" else f"spec={spec.method}"
        raise DsaError(f"{asked} needs the checkpoint's MTP layer, and it has no weights for one. Use spec=none.")
    if (depth := spec.steps or STEPS) > MAX_MTP_STEPS:
        raise DsaError(f"spec.steps must be between 1 and {MAX_MTP_STEPS} for the MTP layer, not {depth}.")
    if spec.method != "tree":
        return SpeculativeConfig("mtp", depth, 1, depth + 1)
    branching = spec.branching or BRANCHING
    most = min(1 + branching + (depth - 1) * branching**2, MAX_ROWS)  # each level expands its best `branching` nodes
    rows = spec.rows or min(3 * (depth + 1), most)
    if not depth < rows <= most:
        raise DsaError(
            f"spec.rows must be between {depth + 1} and {most} for spec.steps={depth} and spec.branching={branching}, "
            f"not {rows}."
        )
    return SpeculativeConfig("tree", depth, branching, rows)
