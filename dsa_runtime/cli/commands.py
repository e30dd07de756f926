"""Runs one job of a command, and prints and saves its result."""

import argparse
import sys
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from dsa_runtime.cli.jobs import Job
from dsa_runtime.config.compose import parse
from dsa_runtime.engine.worker import follow
from dsa_runtime.errors import DsaError
from dsa_runtime.parallel.rendezvous import launched_rank
from dsa_runtime.prompt_file import PromptLine, read_prompts, read_text
from dsa_runtime.serve.command import serve
from dsa_runtime.tools import plan
from dsa_runtime.tools.doctor import command as doctor
from dsa_runtime.tools.generate import generate
from dsa_runtime.tools.output import Result, prepare_folder, to_json
from dsa_runtime.tools.profile import command as profile

WITH_RANKS = ("generate", "profile", "doctor", "serve")  # the commands that may run under torchrun


class Command:
    """A command with its options. It reads its prompts once, for all the jobs of a sweep."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.name: str = args.command
        self.args = args

    def run(self, job: Job) -> int:
        """Run one job, and return its exit code."""
        # Under torchrun every rank runs this command, and only rank 0 reads and prints.
        if self.name in WITH_RANKS:
            settings = parse(job.config)
            if launched_rank(settings.parallel.processes, exclusive=True):
                follow(settings)
                return 0
        if self.name == "generate":
            return generate(job.config, self._prompts, self.args.stop, self.args.json)
        if self.name == "serve":
            serve(job.config)
            return 0
        tools = {"plan": self._plan, "doctor": self._doctor, "profile": self._profile, "ab": self._ab}
        result = tools[self.name](job)
        self._report(job, result)
        if result.code == 130:  # interrupted, and a sweep must not go on
            sys.exit(result.code)
        return result.code

    def _plan(self, job: Job) -> Result:
        self._prepare_out(job)
        return plan.plan(job.config)

    def _doctor(self, job: Job) -> Result:
        self._prepare_out(job)
        return doctor.doctor(job.config)

    def _profile(self, job: Job) -> Result:
        return profile.profile(job.config, self.args.nsys, self._prepare_out(job, profile.FILES))

    def _ab(self, job: Job) -> Result:
        from dsa_runtime.tools.ab import arms  # scipy takes a second to import
        from dsa_runtime.tools.ab import command as ab

        args = self.args
        prompts = self._file_prompts
        for line in prompts:
            if line.sampling is not None:
                raise DsaError(f"{line.place}: ab chooses its own sampling settings. Remove the line's.")
        arm_overrides = {"a": args.a, "b": args.b}
        if args.a_url is None and args.b_url is None:
            arm_settings = arms.compose_arms(job.overrides, arm_overrides, args.config_dir)
            return ab.ab(arm_settings, prompts, self._prepare_out(job, ab.FILES))
        urls = arms.server_arms(job.overrides, arm_overrides, {"a": args.a_url, "b": args.b_url})
        return ab.ab_servers(urls, parse(job.config), prompts, self._prepare_out(job, ab.FILES))

    def _out(self, job: Job) -> Path | None:
        """The job's folder for results, if --out asks for one."""
        if self.args.out is None:
            return None
        if self.args.out == "":
            raise DsaError("--out is empty. Name a folder.")
        folder = Path(self.args.out).expanduser()
        return folder if job.number is None else folder / str(job.number)

    def _prepare_out(self, job: Job, other_files: Sequence[str] = ()) -> Path | None:
        out = self._out(job)
        if out is not None:
            prepare_folder(out, [f"{self.name}.json", *other_files])
        return out

    def _report(self, job: Job, result: Result) -> None:
        data = to_json({"command": self.name, "overrides": job.overrides} | result.data)
        if (out := self._out(job)) is not None:
            (out / f"{self.name}.json").write_text(data + "\n")
            print(f"results  {out}", file=sys.stderr)
        print(data if self.args.json else result.text, flush=True)

    @cached_property
    def _file_prompts(self) -> list[PromptLine]:
        return [line for path in self.args.input for line in read_prompts(path)]

    @cached_property
    def _prompts(self) -> list[PromptLine]:
        """The prompts of `generate`: those of --prompt and --input, or else standard input."""
        prompts = [PromptLine(f"--prompt {number}", text) for number, text in enumerate(self.args.prompt, start=1)]
        prompts += self._file_prompts
        if prompts:
            return prompts
        piped = sys.stdin is not None and not sys.stdin.isatty()
        text = read_text("-") if piped else ""
        if not text:
            raise DsaError("The prompt is empty. Give --prompt TEXT or --input FILE, or pipe text to standard input.")
        return [PromptLine("standard input", text)]
