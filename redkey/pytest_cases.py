"""Claims as pytest tests: one for each subject and claim."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytest

from redkey import expectations
from redkey.adapters import process
from redkey.pytest_plugin import NOTE
from redkey.request import Case, Request, Subjects
from redkey_reports.text import describe
from redkey_reports.wording import printable
from redkey_spec.claims import Claim
from redkey_spec.errors import UsageError
from redkey_spec.results import Verdict


def tests(
    *subjects: Subjects,
    seed: int = 0,
    profile: str = "default",
    claims: str | Iterable[str] = (),
    expect: expectations.Source = None,
    strict: bool = False,
) -> Callable[..., None]:
    """A parametrised test. In a test file, write `test_model = redkey.tests(subject)`."""
    cases = Request.of(seed, profile, claims, expect, strict=strict).cases(subjects)

    @pytest.mark.parametrize(
        ("case", "claim"),
        [pytest.param(c, claim, id=f"{c.name}-{claim.id}") for c in cases for claim in c.claims],
    )
    def test(request: pytest.FixtureRequest, case: Case, claim: Claim) -> None:
        _settle(request.node, case, claim)

    return test


def _settle(node: pytest.Item, case: Case, claim: Claim) -> None:
    __tracebackhide__ = True
    result = case.result(claim)
    if result.verdict.broken and result.expected:
        pytest.xfail(result.expected)
    if result.verdict.broken or (case.request.strict and result.verdict is Verdict.INCONCLUSIVE):
        pytest.fail(describe(result), pytrace=False)
    if not result.verdict.held:
        pytest.skip(printable(f"{result.verdict}: {result.message}"))
    if result.verdict is Verdict.VARIANT:
        node.user_properties.append(
            (NOTE, printable(f"variant {result.variant}: {result.message}"))
        )
    if result.unexpected_pass:
        node.user_properties.append((NOTE, "unexpected pass: it is listed as a known failure"))


class ClaimItem(pytest.Item):
    def __init__(self, *, case: Case, claim: Claim, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case, self.claim = case, claim

    def runtest(self) -> None:
        try:
            _settle(self, self.case, self.claim)
        except UsageError as error:
            pytest.fail(str(error), pytrace=False)

    def reportinfo(self) -> tuple[Any, int, str]:
        return self.path, 0, f"{self.case.name} {self.claim.id}"


class SubjectCollector(pytest.Collector):
    def __init__(self, *, case: Case, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.case = case

    def collect(self) -> Iterator[pytest.Item]:
        for claim in self.case.claims:
            yield ClaimItem.from_parent(self, name=claim.id, case=self.case, claim=claim)


def collectors(session: pytest.Session) -> list[pytest.Collector]:
    """What `--redkey` asks for."""
    option = session.config.option
    try:
        request = Request.of(
            option.redkey_seed,
            option.redkey_profile,
            option.redkey_claim,
            option.redkey_expect,
            strict=option.redkey_strict,
        )
        cases = request.cases(option.redkey)
    except UsageError as error:
        pytest.exit(printable(str(error)), returncode=2)
    session.config.add_cleanup(lambda: process.stop(case.examination.subject for case in cases))
    names = [printable(case.name) for case in cases]
    return [
        SubjectCollector.from_parent(session, name=name, nodeid=name, case=case)
        for name, case in zip(names, cases, strict=True)
    ]
