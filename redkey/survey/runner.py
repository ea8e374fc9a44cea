"""Spreads the architectures over pytest-xdist's workers, and gathers what they find."""

import io
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import chdir, redirect_stdout
from dataclasses import dataclass, field, replace
from importlib.resources import files
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

from redkey.api import expectations
from redkey.api.environment import recorded
from redkey.survey.plugin import FOUND
from redkey_properties.engine.options import Options
from redkey_reports import stored
from redkey_reports.report import Report
from redkey_spec.claims import output
from redkey_spec.errors import UsageError
from redkey_spec.evidence import Text
from redkey_spec.results import Result, Run, Verdict


@dataclass(eq=False)
class Survey:
    architectures: Sequence[str]
    options: Options
    timeout: float  # for one architecture, in seconds
    on_done: Callable[[str], None] = lambda architecture: None
    as_ports: bool = False
    found: dict[str, Run] = field(default_factory=dict)

    def run(self, gateways: Sequence[str]) -> Report:
        """`gateways` are xdist's `--tx` specifications. Ctrl-C gives an incomplete report."""
        arguments = [
            *("-p", "xdist.plugin", "-p", "redkey.survey.plugin", "-p", "no:cacheprovider"),
            *("-c", os.devnull, "--rootdir=.", "--noconftest", "--disable-warnings"),
            # One architecture at a time, so that the slow ones don't queue behind each other.
            *("--dist=load", "--maxschedchunk=1"),
            f"--max-worker-restart={len(self.architectures)}",
            *(f"--tx={gateway}" for gateway in gateways),
            *(f"--survey-architecture={name}" for name in self.architectures),
            f"--survey-seed={self.options.seed}",
            f"--survey-profile={self.options.profile}",
            f"--survey-timeout={self.timeout}",
            *["--survey-as-ports"] * self.as_ports,
        ]
        # The user's folder, plugins and pytest settings have no part in this run.
        alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
        with (
            TemporaryDirectory() as folder,
            chdir(folder),
            patch.dict(os.environ, alone),
            redirect_stdout(io.StringIO()) as log,
        ):
            status = pytest.main(arguments, plugins=[self])
        if not self.found and status != pytest.ExitCode.INTERRUPTED:
            cause = log.getvalue().strip().rpartition("\n")[2].removeprefix("INTERNALERROR> ")
            raise UsageError(f"No worker started ({cause}). Check --tx; a host needs redkey[hf].")
        return self._report()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        name = report.nodeid
        if report.failed:
            message = f"Its worker failed, or took over {self.timeout:g} s (see --timeout)."
            trace = Text(report.longreprtext)
            lost = Result(name, output.shape.id, Verdict.ERROR, message, evidence=(trace,))
            self.found[name] = Run(results=(lost,))
        elif report.when == "call":
            self.found[name] = stored.loads(str(dict(report.user_properties)[FOUND]))
        else:
            return
        self.on_done(name)

    def _report(self) -> Report:
        known, runs = known_failures(), dict(sorted(self.found.items()))

        def excuse(name: str, result: Result) -> str:
            lost = result.subject == name  # a lost worker is filed under its architecture's name
            return known.get((name, result.claim), "") if result.verdict.broken and not lost else ""

        results = [
            replace(result, again=self._again(name), expected=excuse(name, result))
            for name, run in runs.items()
            for result in run.results
        ]
        unreached = [row for run in runs.values() for row in run.tables.get("unreached", [])]
        # A confirmed finding may leave nothing else to try, and that is no new alarm.
        excused = {result.subject for result in results if result.expected}
        excused -= {result.subject for result in results if result.alarming}
        untried = tuple(name for name in Run(results=tuple(results)).unearned if name in excused)
        return recorded(
            results=tuple(results),
            seed=self.options.seed,
            profile=self.options.profile,
            complete=len(runs) == len(self.architectures),
            untried=untried,
            tables={"unreached": unreached},
        )

    def _again(self, architecture: str) -> str:
        options = ["--seed", str(self.options.seed), "--profile", self.options.profile]
        options += ["--timeout", f"{self.timeout:g}", *["--as-ports"] * self.as_ports]
        return shlex.join(["redkey", "survey", "--only", architecture, *options])


def known_failures() -> expectations.Expectations:
    """The confirmed findings, by architecture and claim. A heading may list several."""
    text = files("redkey.survey").joinpath("known_failures.txt").read_text("utf-8")
    listed = expectations.parse(text, "known_failures.txt")
    return {(name, claim): why for (names, claim), why in listed.items() for name in names.split()}
