"""The values of the setting `spec`, each with its drafter for the device and its policy for the host."""

from typing import NamedTuple

from dsa_runtime.speculation.drafter import Drafter, NoDrafter
from dsa_runtime.speculation.dspark.drafter import BlockDrafter
from dsa_runtime.speculation.dspark.policy import ConfidencePolicy
from dsa_runtime.speculation.mtp import ChainDrafter, TreeDrafter
from dsa_runtime.speculation.policy import WindowPolicy


class Method(NamedTuple):
    drafter: type[Drafter]
    policy: type[WindowPolicy] = WindowPolicy


METHODS = {
    "none": Method(NoDrafter),
    "mtp": Method(ChainDrafter),
    "tree": Method(TreeDrafter),
    "dspark": Method(BlockDrafter, ConfidencePolicy),
}
