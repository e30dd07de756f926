"""What a server's role adds to a call."""

import secrets
from functools import partial

from fastapi import FastAPI
from prometheus_client import CollectorRegistry, Counter

from dsa_runtime.engine.fingerprint import fingerprint
from dsa_runtime.scheduler.messages import EngineCoreRequest
from dsa_runtime.scheduler.prefix_exchange import HeldPrefix, PrefixExchange
from dsa_runtime.serve.admission import Admission
from dsa_runtime.serve.async_engine import AsyncEngine, Job
from dsa_runtime.serve.calls import Call
from dsa_runtime.serve.disaggregation import wire
from dsa_runtime.serve.disaggregation.transport import Transport
from dsa_runtime.serve.metrics import PREFIX
from dsa_runtime.serve.protocol import Json
from dsa_runtime.serve.refusal import Refusal


class Role:
    """The role `both`, which adds nothing. The other two derive from it."""

    def __init__(self, engine: AsyncEngine) -> None:
        self.engine = engine

    def attach(self, app: FastAPI, admission: Admission, registry: CollectorRegistry) -> None:
        """Add the role's own routes and metrics."""

    def check(self, call: Call) -> None:
        """Refuse a call that this role cannot serve."""
        if call.kv_transfer_params not in (None, {}):
            message = f"{wire.FIELD} is not supported with serve.role=both. Leave it out, or give the server a role."
            raise Refusal(400, message, wire.FIELD, "unsupported_parameter")

    async def start(self, call: Call, arrived: float) -> Job:
        """Give a call's requests to the engine."""
        return self.engine.add(call.requests, arrived)

    async def reply_fields(self, call: Call) -> Json:
        """What to add to a whole answer, once the call's requests have ended."""
        return {}

    async def close(self) -> None:
        """The server has shut down."""


class TransferringRole(Role):
    """What the roles `prefill` and `decode` share."""

    def __init__(self, engine: AsyncEngine) -> None:
        super().__init__(engine)
        core = engine.core
        assert core.runner.host_copier is not None
        self.engine_id = secrets.token_hex(16)
        self.settings = core.config.settings.serve
        self.memory = core.runner.host_copier.memory
        self.exchanges = [PrefixExchange(group, scheduler.cache) for group, scheduler in enumerate(core.schedulers)]
        self.fingerprint = fingerprint(core.config, self.memory.layout)
        self.transport = Transport(self.engine_id, self.memory.words, self.settings)
        self.handoffs = Counter("handoffs", "Prompts handed over, by outcome", ["outcome"], PREFIX, registry=None)

    def attach(self, app: FastAPI, admission: Admission, registry: CollectorRegistry) -> None:
        registry.register(self.handoffs)

    async def close(self) -> None:
        self.transport.close()

    def release_prefix(self, prefix: HeldPrefix) -> None:
        self.engine.between_steps(partial(self.exchanges[prefix.group].release, prefix))

    def wrong_role(self, field: str) -> Refusal:
        message = f"{wire.FIELD}.{field} is not for a server with serve.role={self.settings.role}."
        return Refusal(400, f"{message} Check the router's --prefill and --decode.", wire.FIELD)


def one_request_per_prompt(call: Call) -> list[EngineCoreRequest]:
    return call.requests[:: call.n]
