"""Pages, and the commands that move them. The host and the kernels share these, so nothing here needs torch."""

from enum import IntEnum

PAGE = 64  # tokens in a page
RESERVED_SLOT = 0  # page 0 belongs to no request, and its first slot is never written


class MoveKind(IntEnum):
    """The first word of a command of the transfer region. Its other two are a source and a target."""

    COPY = -1  # from a page of the KV cache to another
    COPY_SLIDING = -2  # from a page of the sliding window's cache to another
    STORE = -3  # from a request's recurrent state to a snapshot
    LOAD = -4  # from a snapshot to a request's recurrent state
    RESET = -5  # zeros to a request's recurrent state


def cdiv(a: int, b: int) -> int:
    return -(-a // b)
