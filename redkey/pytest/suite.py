"""Claims as pytest tests: one for each subject and claim, and one for a target that won't load."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import pytest

from redkey.api import expectations
from redkey.api.candidates import Candidate, NothingLoaded
from redkey.api.request import Request, Subjects, Texts
from redkey.own.claims import OwnClaim, in_force
from redkey.pytest.summary import NOTE, SUMMARY_LINE, WRONG_USE
from redkey.targets import plugins
from redkey_properties.adapters import process
from redkey_reports import wording
from redkey_reports.text import describe
from redkey_reports.wording import printable
from redkey_spec.claim import Claim
from redkey_spec.errors import UsageError
from redkey_spec.results import Result, Run, Verdict

Test = Callable[[pytest.Item], None]


def tests(
    *subjects: Subjects,
    seed: int = 0,
    profile: str = "default",
    claims: str | Iterable[str] = (),
    expect: expectations.Source = None,
    strict: bool = False,
    against: Subjects | None = None,
    device: str | None = None,
    texts: Texts = (),
) -> Callable[..., None]:
    """A parametrised test. In a test file, write `test_model = redkey.tests(subject)`."""
    request = Request.of(
        seed, profile, claims, expect, device, texts, strict=strict, against=against
    )
    suite = Suite.of(request, subjects)
    every = [
        pytest.param(settle, id=f"{owner}-{name}")
        for owner, own in suite.tests().items()
        for name, settle in own.items()
    ]

    @pytest.mark.parametrize("settle", every)
    def test(request: pytest.FixtureRequest, settle: Test) -> None:
        settle(request.node)

    return test


@dataclass(eq=False)
class Suite:
    """Tests of which one fails just when the run is not ok, however xdist spreads them."""

    request: Request
    candidates: list[Candidate]
    unloaded: dict[str, str]
    # For a failure beneath the selected claims, by subject and claim: the test that reports it.
    _reporters: dict[tuple[str, str], Claim] = field(default_factory=dict)
    _in_time: list[OwnClaim] = field(default_factory=in_force)

    @classmethod
    def of(cls, request: Request, subjects: Sequence[Subjects]) -> Self:
        try:
            return cls(request, *request.load(subjects))
        except NothingLoaded as error:
            return cls(request, [], error.unloaded)

    def tests(self) -> dict[str, dict[str, Test]]:
        """By subject or target, and then by name."""
        tests: dict[str, dict[str, Test]] = {
            candidate.name: {
                claim.id: ClaimTest(self, candidate, claim) for claim in candidate.claims
            }
            for candidate in self.candidates
        }
        for target, message in self.unloaded.items():
            tests.setdefault(target, {})["load"] = LoadTest(self, message)
        return tests

    def settle(self, candidate: Candidate, claim: Claim, node: pytest.Item) -> None:
        __tracebackhide__ = True
        try:
            result = candidate.result(claim)
            objection = ""
            if claim is candidate.claims[-1]:
                self._mind_late_claims(candidate, node)
                objection = self._objection(candidate, node)
        except UsageError as error:
            return _refuse(str(error), node)
        beneath = [
            below
            for below in candidate.broken_beneath()
            if self._reporters.setdefault((candidate.name, below.claim), claim) is claim
        ]
        _annotate(node, result, beneath)
        failures = [describe(each) for each in (*beneath, result) if each.alarming]
        strict = self.request.strict and result.verdict is Verdict.INCONCLUSIVE
        if strict or result.is_undecided_comparison:
            failures.append(describe(result))
        if failures or objection:
            pytest.fail("\n\n".join(failures) or objection, pytrace=False)
        if result.verdict.broken:
            pytest.xfail(result.expected)
        if not result.verdict.held:
            pytest.skip(printable(f"{result.verdict}: {result.message}"))
        return None

    def _mind_late_claims(self, candidate: Candidate, node: pytest.Item) -> None:
        """A claim defined after the tests were made has none. In their file, that is refused."""
        in_time = {own.id for own in self._in_time}
        for own in filter(self.request.chooses, in_force()):
            if own.id not in in_time and isinstance(candidate.subject_run.subject, own.kinds):
                message = f"{own.id} was defined too late to be tried on {candidate.name}."
                if own.origin.file == node.path.resolve():
                    raise UsageError(f"{message} Move it above redkey.tests.")
                node.user_properties.append((SUMMARY_LINE, printable(message)))

    def _objection(self, candidate: Candidate, node: pytest.Item) -> str:
        """A subject's last test answers for the subject, and the very last for the whole run."""
        run = self._enough_of([candidate])
        untried = list(run.untried)
        is_last = candidate is [each for each in self.candidates if each.claims][-1]
        if is_last:
            untried += [each.name for each in self.candidates if not each.claims]
        node.user_properties += [(SUMMARY_LINE, wording.nothing_to_try([name])) for name in untried]
        if run.untried:
            if not is_last:
                return ""
            run = self._enough_of(self.candidates)
            if any(result.verdict is not Verdict.SKIPPED for result in run.results):
                return ""
        if any(result.earns_ok or result.alarming for result in run.results):
            return ""
        return printable(f"{candidate.name}: ") + wording.closing_line(run)

    def _enough_of(self, candidates: Sequence[Candidate]) -> Run:
        """Results up to the first that earns OK or fails a test; other workers may try the rest."""
        results: list[Result] = []
        for result in (result for candidate in candidates for result in candidate.results()):
            results.append(result)
            if result.earns_ok or result.alarming:
                break
        return self.request.report([candidate.name for candidate in candidates], results)


@dataclass(frozen=True)
class ClaimTest:
    suite: Suite
    candidate: Candidate
    claim: Claim

    def __call__(self, node: pytest.Item) -> None:
        __tracebackhide__ = True
        self.suite.settle(self.candidate, self.claim, node)


@dataclass(frozen=True)
class LoadTest:
    suite: Suite
    why: str

    def __call__(self, node: pytest.Item) -> None:
        __tracebackhide__ = True
        _refuse(self.why, node)


def ours(item: pytest.Item) -> ClaimTest | LoadTest | None:
    """The test behind an item, if `--redkey` or `redkey.tests` made it."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    test = item.settle if isinstance(item, Item) else parameters.get("settle")
    return test if isinstance(test, ClaimTest | LoadTest) else None


def _annotate(node: pytest.Item, result: Result, beneath: list[Result]) -> None:
    """What pytest's outcomes can't say goes into its summary."""
    notes = [f"known failure of {b.claim}: {b.expected}" for b in beneath if b.expected]
    if result.verdict is Verdict.VARIANT:
        notes.append(f"variant {result.variant}: {result.message}")
    if result.unexpected_pass:
        notes.append("unexpected pass: it is listed as a known failure")
    node.user_properties += [(NOTE, printable(note)) for note in notes]
    coverage = printable(f"{result.subject}: {result.coverage}") if result.coverage else ""
    uncompared = wording.uncompared([result], "--redkey-against TARGET")
    caveats = wording.doubts([result]), coverage, uncompared
    node.user_properties += [(SUMMARY_LINE, caveat) for caveat in caveats if caveat]


def _refuse(message: str, node: pytest.Item) -> None:
    __tracebackhide__ = True
    node.user_properties.append((WRONG_USE, message))
    pytest.fail(printable(message, keep="\n"), pytrace=False)


class Item(pytest.Item):
    def __init__(self, *, settle: Test, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.settle = settle

    def runtest(self) -> None:
        self.settle(self)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, self.nodeid.replace("::", " ")


class Collector(pytest.Collector):
    def __init__(self, *, tests: dict[str, Test], **keywords: Any) -> None:
        super().__init__(**keywords)
        self.tests = tests

    def collect(self) -> Iterator[pytest.Item]:
        for name, settle in self.tests.items():
            yield Item.from_parent(self, name=name, settle=settle)


def load_plugins(names: Iterable[str]) -> None:
    try:
        plugins.load(names)
    except UsageError as error:
        pytest.exit(printable(str(error), keep="\n"), returncode=2)


def collectors(session: pytest.Session) -> list[pytest.Collector]:
    """What `--redkey` asks for."""
    option = session.config.option
    try:
        request = Request.of(
            option.redkey_seed,
            option.redkey_profile,
            option.redkey_claim,
            option.redkey_expect,
            option.redkey_device,
            option.redkey_texts,
            strict=option.redkey_strict,
            against=option.redkey_against,
        )
        suite = Suite.of(request, option.redkey)
    except UsageError as error:
        if not hasattr(session.config, "workerinput"):
            pytest.exit(printable(str(error), keep="\n"), returncode=2)
        # An xdist worker can't end the run with a message, but it can fail a test.
        every: dict[str, dict[str, Test]] = {"redkey": {"load": partial(_refuse, str(error))}}
    else:
        subjects = [candidate.subject_run.subject for candidate in suite.candidates]
        session.config.add_cleanup(partial(process.stop, subjects))
        every = suite.tests()
    return [
        Collector.from_parent(session, name=printable(owner), nodeid=printable(owner), tests=own)
        for owner, own in every.items()
    ]
