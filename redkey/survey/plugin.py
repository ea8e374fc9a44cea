"""The survey as a pytest run, with one test for each architecture. Each worker loads this."""

import faulthandler
import gc
import os
import sys
from dataclasses import replace
from typing import Any

import pytest

from redkey.survey.architectures import Unreached, ports, subjects
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_reports import stored
from redkey_spec.errors import UsageError
from redkey_spec.results import Result, Run

FOUND = "redkey_survey"  # the key of an architecture's stored run among a test's user properties


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--survey-architecture", action="append", default=[])
    parser.addoption("--survey-seed", type=int)
    parser.addoption("--survey-profile")
    parser.addoption("--survey-timeout", type=float)
    parser.addoption("--survey-as-ports", action="store_true")


def pytest_configure(config: pytest.Config) -> None:
    # Before a worker imports torch: tiny models gain nothing by threads.
    if hasattr(config, "workerinput"):
        os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")


@pytest.hookimpl(tryfirst=True)
def pytest_make_collect_report(collector: pytest.Collector) -> pytest.CollectReport:
    """No file is collected, so the tests are the same in every folder and on every host."""
    names = collector.config.option.survey_architecture
    items: list[Any] = [Architecture.from_parent(collector, name=n, nodeid=n) for n in names]
    return pytest.CollectReport(collector.nodeid, "passed", None, items)


class Architecture(pytest.Item):
    def runtest(self) -> None:
        # Nothing can interrupt native code, so a hang is made a crash, which xdist survives.
        timeout = self.config.option.survey_timeout
        faulthandler.dump_traceback_later(timeout, exit=True, file=sys.__stderr__ or sys.stderr)
        try:
            self.user_properties.append((FOUND, stored.dumps(self._examine())))
        finally:
            faulthandler.cancel_dump_traceback_later()

    def _examine(self) -> Run:
        gc.collect()  # or the last architecture's models would be kept for good
        gc.freeze()  # or each collection goes through all of transformers again
        option = self.config.option
        options = Options(option.survey_seed, option.survey_profile)
        try:
            if option.survey_as_ports:
                return Run(results=_as_ports(self.name, replace(options, claims=("numerics",))))
            runs = [SubjectRun(subject, options) for subject in subjects(self.name)]
        except Unreached as reason:
            return Run(tables={"unreached": [{"architecture": self.name, "reason": str(reason)}]})
        return Run(results=tuple(result for one in runs for result in one.run()))


def _as_ports(architecture: str, options: Options) -> tuple[Result, ...]:
    """Eager attention is tried after an alarm only, to tell whether the kernel is its cause."""
    default, eager = ports(architecture)
    try:
        results = SubjectRun(default, options).run()
        if any(result.verdict.broken for result in results):
            results += SubjectRun(eager, options).run()
    except UsageError as error:
        raise Unreached(str(error)) from None
    return tuple(results)
