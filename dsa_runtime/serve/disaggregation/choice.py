"""Chooses a server's role from its settings."""

import os

from dsa_runtime.config.settings import Settings
from dsa_runtime.errors import DsaError
from dsa_runtime.parallel.rendezvous import launched_rank
from dsa_runtime.serve.async_engine import AsyncEngine
from dsa_runtime.serve.disaggregation.decode import DecodeRole
from dsa_runtime.serve.disaggregation.prefill import PrefillRole
from dsa_runtime.serve.disaggregation.role import Role
from dsa_runtime.serve.disaggregation.transport import import_nixl


def require_possible_role(settings: Settings) -> None:
    """Refuse, before the weights load, a role that could not start."""
    if settings.serve.role == "both":
        return
    ranks = settings.parallel.processes
    if launched_rank(ranks) is not None and os.environ.get("LOCAL_WORLD_SIZE") != str(ranks):
        raise DsaError(f"serve.role={settings.serve.role} needs all of a server's ranks on one host.")
    import_nixl()


def make_role(engine: AsyncEngine, key: str | None) -> Role:
    match engine.core.config.settings.serve.role:
        case "prefill":
            return PrefillRole(engine)
        case "decode":
            return DecodeRole(engine, key)
        case "both":
            return Role(engine)
