"""`redkey.check`. It stays in the caller's process, where a debugger works."""

from collections.abc import Iterable

from redkey.api import expectations
from redkey.api.candidates import names_in_one_run
from redkey.api.request import Request, Subjects, Texts
from redkey_properties.adapters import process
from redkey_reports.report import Report
from redkey_spec.errors import UsageError


def check(
    *subjects: Subjects,
    seed: int = 0,
    profile: str = "default",
    claims: str | Iterable[str] = (),
    expect: expectations.Source = None,
    strict: bool = False,
    against: Subjects | None = None,
    device: str | None = None,
    texts: Texts = (),
) -> Report:
    """Try every claim that applies to the subjects, or to the reference if none is given.

    A subject may also be a list of subjects, or a target as on the command line. `claims` takes
    ids, topics or patterns; `expect` a file of known failures, or a dict of claims and reasons.
    `against` is a model or a target, whose numbers the models should give. `device` is where `hf:`
    targets and originals run: by default torch's accelerator, if it has one. `texts` are your own,
    as a list or a file, to be tried beside redkey's.
    """
    request = Request.of(
        seed, profile, claims, expect, device, texts, strict=strict, against=against
    )
    candidates, unloaded = request.load(subjects)
    try:
        if unloaded:
            raise UsageError("\n".join(unloaded.values()))
        results = [result for candidate in candidates for result in candidate.results()]
        entries = [candidate.entry for candidate in candidates]
        return request.report(names_in_one_run(entries), results, entries=entries)
    finally:
        process.stop(candidate.subject_run.subject for candidate in candidates)
