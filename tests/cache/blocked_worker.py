"""A worker whose copies to and from the host tier wait for as long as the file that `BLOCKER` names exists."""

import os
import time
from pathlib import Path

from dsa_runtime.engine import worker
from dsa_runtime.runner.host_copier import HostCopier

BLOCKER = "COPIES_WAIT_FOR_FILE"  # an environment variable


def main():
    copy_all = HostCopier._copy_all

    def copy_once_unblocked(*arguments):
        while Path(os.environ[BLOCKER]).exists():
            time.sleep(0.01)
        copy_all(*arguments)

    HostCopier._copy_all = copy_once_unblocked
    worker.main()
