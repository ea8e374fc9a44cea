"""Whether a claim is being tried beside a known failure."""

from typing import Any

from redkey_properties.trial import Trial
from redkey_spec.claims import Claim
from redkey_spec.results import Verdict


def known_to_fail(trial: Trial[Any], *claims: Claim) -> bool:
    """Whether one of these failed beneath the trial's claim, which is being tried despite that."""
    despite = trial.claim.despite
    return any(claim in despite and trial.verdict(claim) is Verdict.FAIL for claim in claims)
