"""The real server, in a process of its own."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.ranks import wait_until_serving


class Served(NamedTuple):
    pid: int
    port: int

    def cpu_seconds(self):
        """Of all its threads."""
        return cpu_seconds(Path(f"/proc/{self.pid}/stat"))

    def event_loop_cpu_seconds(self):
        """The event loop runs on the main thread."""
        return cpu_seconds(Path(f"/proc/{self.pid}/task/{self.pid}/stat"))


def cpu_seconds(stat_file):
    user_ticks, system_ticks = stat_file.read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def served(overrides):
    command = sys.executable, "-m", "dsa_runtime", "serve", "serve.port=0", *overrides
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        log_reader = threading.Thread(target=process.stderr.read)
        try:
            url, start_up_report = wait_until_serving(process.stderr)
            print(start_up_report)
            log_reader.start()
            yield Served(process.pid, urlsplit(url).port)
        finally:
            process.terminate()
        log_reader.join()
