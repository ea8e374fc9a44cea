"""Trying a claim in full on cheap copies of a subject, and then on the subject itself."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from redkey_properties.engine.findings import Finding
from redkey_properties.engine.trial import Trial
from redkey_spec.claims import CLAIMS
from redkey_spec.results import Verdict


def with_stand_ins(attempt: Callable[[Trial[Any]], Finding], trial: Trial[Any]) -> Finding:
    """A user's own claim may be about the weights, so it gets none."""
    is_ours = trial.claim in CLAIMS.select(())
    held: list[Finding] = []
    for copy in trial.subject.stand_ins_for(trial.claim.id) if is_ours else ():
        finding = attempt(trial.for_subject(copy))
        if finding.verdict is Verdict.FAIL:
            return finding.plus(note=f"This is on {copy.name}.")
        if finding.verdict.held or finding.coverage:
            held.append(replace(finding, message=f"On {copy.name}: {finding.message}"))
        else:  # it may be the copy that is at fault, so the subject itself must show everything
            return attempt(trial.for_subject(trial.cached(_by_itself)))
    own = attempt(trial)
    if not held or own.verdict.broken:
        return own
    itself = replace(own, message=own.message and f"Itself: {own.message}", evidence=())
    findings = [*held, itself]
    doubts = (each for each in findings if each.verdict is Verdict.INCONCLUSIVE)
    leading = next(doubts, None) or next((each for each in findings if each.variant), held[0])
    return replace(
        leading,
        message=" ".join(finding.message for finding in findings).rstrip(),
        evidence=own.evidence or held[0].evidence,
        coverage=leading.coverage or own.coverage * own.verdict.held,
    )


def _by_itself(trial: Trial[Any]) -> Any:
    return replace(trial.subject, copies=None)
