"""Spreads the architectures over workers, here and on other hosts, and gathers what they find."""

import os
import shlex
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib.resources import files

from redkey.api import expectations
from redkey.api.environment import recorded
from redkey.workers.gateways import Gateway
from redkey_properties.engine.options import Options
from redkey_properties.engine.tracebacks import users_part_of_dump
from redkey_properties.processes.pool import as_completed
from redkey_properties.processes.serving import Handler
from redkey_properties.processes.worker import HUNG, Lost, Worker
from redkey_properties.survey.checks import examine
from redkey_reports import stored
from redkey_reports.report import Report
from redkey_spec.claims import output
from redkey_spec.evidence import Text
from redkey_spec.results import Result, Run, Verdict

# Tiny models gain nothing by threads.
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def examined(architecture: str, seed: int, profile: str, as_ports: bool) -> str:
    """In and out go only plain values, which can travel between hosts."""
    return stored.dumps(examine(architecture, Options(seed, profile), as_ports))


@dataclass(eq=False)
class Survey:
    architectures: Sequence[str]
    options: Options
    timeout: float  # for one architecture, in seconds
    as_ports: bool = False
    found: dict[str, Run] = field(default_factory=dict)

    def run(self, jobs: int, gateways: Sequence[str]) -> Generator[str, None, None]:
        """Each architecture's name, once it is done. `gateways` have one worker each."""
        remote = [Gateway(spec, examined, _ENVIRONMENT, self.timeout) for spec in gateways]
        handlers: list[Handler] = [*remote, *[_examine_here] * jobs]
        workers = [Worker(handler, os.environ | _ENVIRONMENT) for handler in handlers]
        how = self.options.seed, self.options.profile, self.as_ports
        orders = [(name, *how) for name in self.architectures]
        with closing(as_completed(workers, orders, self.timeout)) as answers:
            for index, answer in answers:
                name, is_lost = self.architectures[index], isinstance(answer, Lost)
                self.found[name] = self._loss(name, answer) if is_lost else stored.loads(answer)
                yield name

    def _loss(self, name: str, lost: Lost) -> Run:
        how = f"took over {self.timeout:g} s (see --timeout)" if lost.how == HUNG else lost.how
        evidence = (Text(text),) if (text := users_part_of_dump(lost.output)) else ()
        error = Result(name, output.shape.id, Verdict.ERROR, f"Its worker {how}.")
        return Run(results=(replace(error, evidence=evidence),))

    def report(self) -> Report:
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


def _examine_here(order: tuple[str, int, str, bool], channel: object) -> str:
    return examined(*order)


def known_failures() -> expectations.Expectations:
    """The confirmed findings, by architecture and claim. A heading may list several."""
    text = files("redkey_properties.survey").joinpath("known_failures.txt").read_text("utf-8")
    listed = expectations.parse(text, "known_failures.txt")
    return {(name, claim): why for (names, claim), why in listed.items() for name in names.split()}
