"""How much a round drafts. The scheduler, the sizing and the drafters all read it from here."""

from dataclasses import dataclass

from dsa_runtime.config import MAX_ROWS, SpecSettings
from dsa_runtime.errors import DsaError

STEPS, BRANCHING = 3, 3


@dataclass(frozen=True)
class Window:
    method: str = "none"
    depth: int = 0  # the most drafts that a round can accept for one request
    branching: int = 1
    rows: int = 1  # verified for each request: its last token, and the drafts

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
        return f"{self.method}, depth {self.depth}" if self.depth else "none"


def resolve_window(spec: SpecSettings, has_mtp: bool) -> Window:
    # Plain decoding ignores the other settings, so that one sweep can compare it with a drafter.
    if spec.method == "none":
        return Window()
    for key, value in (("branching", spec.branching), ("rows", spec.rows)):
        if value is not None and spec.method != "tree":
            raise DsaError(f"spec.{key} shapes a tree, but spec is {spec.method}. Add spec=tree.")
    if spec.method == "auto" and spec.steps is None and not has_mtp:
        return Window()
    if not has_mtp:
        asked = "spec.steps" if spec.method == "auto" else f"spec={spec.method}"
        raise DsaError(f"{asked} needs the checkpoint's MTP layer, and it has no weights for one. Use spec=none.")
    depth = spec.steps or STEPS
    if spec.method != "tree":
        return Window("mtp", depth, 1, depth + 1)
    branching = spec.branching or BRANCHING
    most = min(1 + branching + (depth - 1) * branching**2, MAX_ROWS)  # each level expands its best `branching` nodes
    rows = spec.rows or min(3 * (depth + 1), most)
    if not depth < rows <= most:
        raise DsaError(
            f"spec.rows must be between {depth + 1} and {most} for spec.steps={depth} and spec.branching={branching}, "
            f"not {rows}."
        )
    return Window("tree", depth, branching, rows)
