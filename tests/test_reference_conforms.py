"""The built-in reference against every claim, each of which must hold on some subject of it."""

from functools import cache, wraps

import pytest

import redkey
from redkey_properties.engine.registry import procedures_for
from redkey_properties.reference.batches import reference_batches
from redkey_properties.reference.subjects import reference_subjects
from redkey_spec.claims import CLAIMS

conforms = redkey.tests(strict=True)


@cache
def first_to_offer():
    """By claim: the test of the first subject that offers what the claim needs.

    Which claims some batches can try is known only once they are read.
    """
    return {
        claim.id: f"{subject.name}-{claim.id}"
        for subject in reversed(reference_subjects())
        if not isinstance(subject, redkey.Batches)
        for claim, procedure in procedures_for(subject).items()
        if claim.id in CLAIMS and not procedure.skip_reason(subject)
    }


def test_every_claim_has_a_subject_on_which_it_may_not_be_skipped():
    [every] = conforms.pytestmark
    of_batches = {r.claim for r in redkey.check(*reference_batches()).results if r.verdict.held}
    assert set(first_to_offer()) | of_batches == set(CLAIMS)
    assert set(first_to_offer().values()) <= {test.id for test in every.args[1]}


@wraps(conforms)
def test_reference(request, settle):
    try:
        conforms(request, settle)
    except pytest.skip.Exception:
        assert request.node.callspec.id not in first_to_offer().values()
        raise
