"""`--redkey-report` and `--redkey-json`: the tests' results, put together as one run.

Under xdist only the workers know the tests, and only the controller sees them all end. So all that
the run is made of travels on the tests' reports, with or without xdist.
"""

import pickle
import warnings
from argparse import Namespace
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from redkey.api.candidates import Entry, names_in_one_run, why_stopped
from redkey.api.environment import recorded
from redkey.pytest.suite import ClaimTest, Suite, ours
from redkey.pytest.summary import WRONG_USE
from redkey.targets.loading import file_of
from redkey_reports.destination import Destination
from redkey_reports.wording import printable
from redkey_spec.errors import Caution, UsageError
from redkey_spec.evidence import Text
from redkey_spec.results import NOT_RUN, UNFINISHED, Result, Run, Verdict

# Attributes of a test's report, each with a pickle. As user properties they would reach JUnit.
_PLAN, _RESULTS = "redkey_plan", "redkey_results"


@dataclass(frozen=True)
class _Planned:
    """One subject's tests."""

    entry: Entry
    target: str  # for a subject in code, its test file
    tests: dict[str, str]  # the selected ones' node ids, by claim
    narrowed: bool  # whether the user left some claims out


@dataclass(frozen=True)
class _Plan:
    options: dict[str, Any]  # the run's seed, profile and strictness
    unloaded: dict[str, str]
    subjects: list[_Planned]


def _plan(items: list[pytest.Item]) -> _Plan:
    tests = {item.nodeid: test for item in items if (test := ours(item))}
    files: dict[Suite, str] = {test.suite: node.partition("::")[0] for node, test in tests.items()}
    selected: dict[int, dict[str, str]] = {}
    for node, test in tests.items():
        if isinstance(test, ClaimTest):
            selected.setdefault(id(test.candidate), {})[test.claim.id] = node
    subjects = []
    for suite, file in files.items():
        for candidate in suite.candidates:
            target, own = candidate.entry.identity.target, selected.get(id(candidate), {})
            narrowed = bool(suite.request.options.claims) or len(own) < len(candidate.entry.claims)
            subjects.append(
                _Planned(candidate.entry, file if target is None else target, own, narrowed)
            )
    options: dict[str, Any] = {"strict": any(suite.request.strict for suite in files)}
    if first := next(iter(files), None):
        options |= {"seed": first.request.options.seed, "profile": first.request.options.profile}
    unloaded = {target: why for suite in files for target, why in suite.unloaded.items()}
    return _Plan(options, unloaded, subjects)


class _Sender:
    """In each process that runs tests."""

    plan_sent = False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not self.plan_sent:  # with the first setup, so before a subject can crash the worker
            setattr(report, _PLAN, pickle.dumps(_plan(item.session.items)))
            self.plan_sent = True
        if report.when == "call" and isinstance(test := ours(item), ClaimTest):
            candidate = test.candidate
            if own := candidate.subject_run.results.get(test.claim.id):
                results = [*candidate.broken_beneath(), candidate.entry.finish(own)]
                setattr(report, _RESULTS, pickle.dumps(results))
        return report


@dataclass(eq=False)
class _Recorder:
    """In the process that the user started."""

    option: Namespace
    destination: Destination
    plan: _Plan | None = None
    results: dict[str, list[Result]] = field(default_factory=dict)  # by node id
    without_result: dict[str, pytest.TestReport] = field(default_factory=dict)
    uncollected: dict[str, str] = field(default_factory=dict)  # why, by test file
    stops: list[str] = field(default_factory=list)  # why it ended early; empty for an interruption
    said: list[str] = field(default_factory=list)  # for pytest's summary
    saved: bool = False

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:  # nothing tells whether it would have had subjects
            name, trace = report.nodeid or "the tests", report.longreprtext.strip()
            cause = trace.rpartition("\n")[2].removeprefix("E ").strip()
            self.uncollected[name] = f"Can't load {name}: {cause}\n{trace}"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        node = report.nodeid
        if hasattr(report, _PLAN):
            self.plan = pickle.loads(getattr(report, _PLAN))
        refusals = [str(why) for key, why in report.user_properties if key == WRONG_USE]
        self.stops += (
            why for why in refusals if self.plan and why not in self.plan.unloaded.values()
        )
        if hasattr(report, _RESULTS):
            if not any(result.alarming for result in self.results.get(node, ())):  # if run twice
                self.results[node] = pickle.loads(getattr(report, _RESULTS))
        elif not report.passed and not refusals:
            self.without_result.setdefault(node, report)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        ending = excinfo.value
        self.stops.append(ending.msg if isinstance(ending, pytest.exit.Exception) else "")

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.stops.append(why_stopped(excinfo.value))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        try:
            self.save()
        except UsageError as error:
            self.said.append(f"redkey: {error}")
            session.exitstatus = 2

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        for line in dict.fromkeys(self.said):
            terminalreporter.write_line(printable(line))

    def pytest_unconfigure(self) -> None:
        if not self.saved:  # the session never began, as when a plugin of claims is refused
            with suppress(UsageError):
                self.save()

    def save(self) -> None:
        self.saved = True
        if page := self.write(self.destination.save, self.run()):
            self.said.append(f"Report: {page}")

    def write(self, how: Callable[[Run], Path | None], run: Run) -> Path | None:
        with warnings.catch_warnings(record=True, action="always", category=Caution) as caught:
            page = how(run)
        self.said += (f"redkey: warning: {warning.message}" for warning in caught)
        return page

    def run(self) -> Run:
        """What is known so far."""
        option = self.option
        options = {"seed": option.redkey_seed, "profile": option.redkey_profile}
        plan = self.plan or _Plan({}, {}, [])
        unfinished = [] if self.plan else list(option.redkey)
        results: list[Result] = []
        untried = []
        names = names_in_one_run([planned.entry for planned in plan.subjects])
        for name, planned in zip(names, plan.subjects, strict=True):
            own: dict[str, Result] = {}
            for result in self._results_of(planned):
                own.setdefault(result.claim, replace(result, subject=name, target=planned.target))
            results += own.values()
            if not own.keys() >= {*planned.entry.claims}:
                unfinished.append(planned.target)
            elif planned.narrowed and {r.verdict for r in own.values()} <= {Verdict.SKIPPED}:
                untried.append(name)
        stopped = "\n".join(dict.fromkeys(filter(None, self.stops)))
        unloaded = dict.fromkeys(filter(None, unfinished), UNFINISHED) | plan.unloaded
        return recorded(
            (planned.entry for planned in plan.subjects),
            **options | plan.options,
            results=tuple(results),
            untried=tuple(untried),
            unloaded=unloaded | self.uncollected,
            complete=not (unfinished or stopped or (self.stops and not self.plan)),
            stopped=stopped,
        )

    def _results_of(self, planned: _Planned) -> Iterator[Result]:
        """A test that was due and has not run gives none."""
        entry = planned.entry
        for claim in entry.claims:
            node = planned.tests.get(claim)
            if node is None:
                yield entry.finish(Result(entry.name, claim, Verdict.SKIPPED, NOT_RUN))
            elif node in self.results:
                yield from self.results[node]
            elif report := self.without_result.get(node):
                yield entry.finish(_in_place_of_a_result(entry.name, claim, report))


def _in_place_of_a_result(subject: str, claim: str, report: pytest.TestReport) -> Result:
    """For a test that a marker skipped, or that a fixture, a time limit or a crash ended."""
    if report.skipped:
        return Result(subject, claim, Verdict.SKIPPED, NOT_RUN)
    message = "Its test ended without a verdict."
    return Result(subject, claim, Verdict.ERROR, message, evidence=(Text(report.longreprtext),))


def _recorder(config: pytest.Config, option: Namespace) -> _Recorder:
    here = config.invocation_params.dir  # a test may change the working folder
    json, folder = (here / p if p else None for p in (option.redkey_json, option.redkey_report))
    read = [*option.redkey, *option.redkey_plugin, option.redkey_against, option.redkey_expect]
    inputs = [file_of(target) for target in read if target]
    return _Recorder(option, Destination(json, folder, ("results", "statistics"), inputs))


def start_saving(config: pytest.Config) -> None:
    config.pluginmanager.register(_Sender())
    if hasattr(config, "workerinput"):
        return
    try:
        recorder = _recorder(config, config.option)
        recorder.write(recorder.destination.begin, recorder.run())
    except UsageError as error:
        pytest.exit(printable(str(error), keep="\n"), returncode=2)
    config.pluginmanager.register(recorder)


def save_false_start(config: pytest.Config, error: BaseException) -> None:
    with suppress(UsageError):  # pytest is about to show `error`
        recorder = _recorder(config, config.known_args_namespace)
        recorder.stops.append(why_stopped(error))
        recorder.save()
