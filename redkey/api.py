"""`redkey.check`. It stays in the caller's process, where a debugger works."""

from collections.abc import Iterable

from redkey import expectations
from redkey.adapters import process
from redkey.request import Request, Subjects
from redkey_reports.report import Report


def check(
    *subjects: Subjects,
    seed: int = 0,
    profile: str = "default",
    claims: str | Iterable[str] = (),
    expect: expectations.Source = None,
    strict: bool = False,
) -> Report:
    """Try every claim that applies to the subjects, or to the reference if none is given.

    A subject may also be a list of subjects, or a target as on the command line. `claims` takes
    ids, topics or patterns; `expect` a file of known failures, or a dict of claims and reasons.
    """
    request = Request.of(seed, profile, claims, expect, strict=strict)
    cases = request.cases(subjects)
    try:
        return request.report(case.result(claim) for case in cases for claim in case.claims)
    finally:
        process.stop(case.examination.subject for case in cases)
