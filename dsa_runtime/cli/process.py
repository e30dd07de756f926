"""The command's process: its standard streams and Ctrl-C, whose failures get one line and no traceback."""

import errno
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

INTERRUPTED = 130
BROKEN_PIPE = 141
STANDARD_ERROR = 2


def fill_closed_descriptors() -> None:
    """Open the null device as each standard stream that is closed. Otherwise the next file would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= STANDARD_ERROR:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if sys.stderr is None:  # `print` would send the reports to standard output
        sys.stderr = os.fdopen(STANDARD_ERROR, "w", errors="backslashreplace", closefd=False)


def require_standard_output() -> None:
    if sys.stdout is None:
        sys.exit("dsa-runtime: error: Standard output is closed. To discard the results, send them to /dev/null.")


@contextmanager
def exiting_on_output_errors() -> Iterator[None]:
    """Turn a failure to write the results into SystemExit."""
    try:
        yield
    except UnicodeEncodeError as error:
        if _can_print(error.object):
            raise
        sys.exit(
            f"dsa-runtime: error: Standard output's encoding, {sys.stdout.encoding}, cannot hold the results. "
            "Set PYTHONIOENCODING=utf-8, or use --json."
        )
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would flush into it again
        sys.exit(BROKEN_PIPE if error.errno == errno.EPIPE else f"dsa-runtime: error: {error.strerror}.")


@contextmanager
def exiting_on_second_interrupt() -> Iterator[None]:
    """The first Ctrl-C raises KeyboardInterrupt, as usual. A second ends the process at once, even as Python exits."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, _on_first_interrupt)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is _on_first_interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _on_first_interrupt(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGINT, _on_second_interrupt)
    raise KeyboardInterrupt


def _on_second_interrupt(number: int, frame: FrameType | None) -> None:
    with suppress(OSError):
        os.write(STANDARD_ERROR, b"dsa-runtime: error: Interrupted again, so it ends without cleaning up.\n")
    os._exit(INTERRUPTED)


def _can_print(text: str) -> bool:
    try:
        text.encode(sys.stdout.encoding, sys.stdout.errors or "strict")
    except UnicodeEncodeError:
        return False
    return True
