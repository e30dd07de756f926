"""The dsa-runtime command: arguments.py reads the command line, jobs.py runs Hydra, and commands.py runs one job."""

import sys
from collections.abc import Sequence

from dsa_runtime.cli import process
from dsa_runtime.cli.arguments import parse_arguments
from dsa_runtime.cli.jobs import exit_with_error, run_jobs
from dsa_runtime.errors import DsaError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code. That of a sweep is the highest of its jobs."""
    process.fill_closed_descriptors()
    try:
        with process.exiting_on_second_interrupt():
            args = parse_arguments(sys.argv[1:] if argv is None else argv)
            if args.command != "serve" or args.cfg:
                process.require_standard_output()
            from dsa_runtime.cli.commands import Command  # imports torch, which --help and --version need not wait for

            return max(run_jobs(args, Command(args).run), default=0)
    except DsaError as error:
        exit_with_error(error)
    except KeyboardInterrupt:
        return process.INTERRUPTED
