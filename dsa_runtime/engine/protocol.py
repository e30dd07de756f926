"""The messages between rank 0 and a worker, in the order in which they come."""

import msgspec

from dsa_runtime.parallel.channel import Channel
from dsa_runtime.scheduler.output import SchedulerOutput, StepOutput


class Message(msgspec.Struct, tag=True, frozen=True):
    """Its class's name travels with it."""


# From rank 0 to its workers.


class Start(Message, frozen=True):
    """Configure the rank, and download any weights. The answer is `Done`."""

    settings: str  # as JSON, since they may hold integers and text that MessagePack cannot
    threads: int


class Connect(Message, frozen=True):
    """Join the process groups. The answer is `FreeMemory`."""


class BuildModel(Message, frozen=True):
    """The answer is `Done`."""

    free_bytes: int  # the least of any rank


class Capture(Message, frozen=True):
    """The answer is `Streams`."""


class LoadWeights(Message, frozen=True):
    """The answer is `Done`."""


class Launch(Message, frozen=True):
    step: SchedulerOutput


class SendOutput(Message, frozen=True):
    """The answer is a step's `RankOutput`."""

    is_latest: bool = True  # otherwise the one before


class Rehearse(Message, frozen=True):
    requests: int
    max_seq_len: int
    width: int


class UseGraphs(Message, frozen=True):
    enabled: bool


class Dismiss(Message, frozen=True):
    """Shut down."""


class Lost(Message, frozen=True):
    """Some rank has been lost, so end at once."""

    cause: str


Command = (
    Start | Connect | BuildModel | Capture | LoadWeights | Launch | SendOutput | Rehearse | UseGraphs | Dismiss | Lost
)


# From a worker to rank 0.


class Done(Message, frozen=True):
    pass


class FreeMemory(Message, frozen=True):
    free_bytes: int


class Streams(Message, frozen=True):
    by_region: dict[str, int | None]


class RankOutput(Message, frozen=True):
    output: StepOutput


class Copied(Message, frozen=True):
    """One more step's copies to and from the host tier have ended. It comes unasked, at any time."""


class Failed(Message, frozen=True):
    """In place of any answer."""

    cause: str


Answer = Done | FreeMemory | Streams | RankOutput | Copied | Failed

_commands = msgspec.msgpack.Decoder(Command)
_answers = msgspec.msgpack.Decoder(Answer)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def sendable(text: str) -> str:
    """An error may quote a file's name that is not valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def receive_command(channel: Channel) -> Command | None:
    """None once the channel has closed."""
    data = channel.receive()
    return None if data is None else _commands.decode(data)


def receive_answer(channel: Channel) -> Answer | None:
    """None once the channel has closed."""
    data = channel.receive()
    return None if data is None else _answers.decode(data)
