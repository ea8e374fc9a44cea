"""Hypothesis draws for every model claim, and a seed means the same everywhere."""

import re
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from redkey_impl.models import T5, Bert, Gpt
from redkey_properties.engine.drawing import falsify
from redkey_properties.engine.findings import errored
from redkey_properties.engine.judges.judge import failure
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference.models import as_subject
from redkey_properties.selftest.catalogue.models.kit import tiny, with_forward
from redkey_spec.claims import CLAIMS, causal, output, padding

# Parameters that are only declared give a tiny model the budget of a real one.
REAL_SIZE = {"weight": (125_000_000,)}


def trial(claim=output.shape):
    return SubjectRun(as_subject(tiny(Gpt)), Options()).trial(claim, avoided={})


def drawn(result):
    return int(re.search(r"Hypothesis drew (\d+)", result.message)[1])


@pytest.mark.parametrize("kind", [Bert, Gpt, T5])
def test_every_claim_gets_drawn_cases_even_at_real_size_under_quick(kind):
    subject = as_subject(tiny(kind, layers=1), parameters=REAL_SIZE, config=None, mask_id=3)
    passes = [r for r in SubjectRun(subject, Options(0, "quick")).run() if r.verdict == "pass"]
    searched = [result for result in passes if result.claim != "generation.stops"]
    assert len(searched) >= 14
    assert [result.claim for result in searched if drawn(result) < 1] == []


def test_thorough_draws_many():
    subject = as_subject(tiny(Gpt, layers=1), parameters=REAL_SIZE)
    assert drawn(SubjectRun(subject, Options(0, "thorough")).result(output.shape)) >= 20


def test_a_drawn_case_finds_what_no_planned_one_has():
    model = tiny(Gpt, layers=1)

    def forward(ids):
        rows, length = ids.shape
        return model.forward(ids)[:, : length - (rows >= 5 and length >= 9)]

    result = SubjectRun(with_forward(model, forward), Options(0, "thorough")).result(output.shape)
    assert "for ids of shape [5, 9]" in result.message


def test_a_drawn_case_is_shrunk():
    def test(number):
        return failure("Too large.") if number >= 10 else None

    assert falsify(trial(), st.integers(0, 1000), test, 20)[0] == 10


def test_hypothesis_still_takes_its_constants_where_we_switch_them_off():
    """If this fails, a seed depends on the user's modules again: see `engine/drawing.py`."""
    ours = mock.Mock(side_effect=Constants)
    with mock.patch.multiple(providers, _get_local_constants=ours, CONSTANTS_CACHE=(cache := {})):
        given(st.lists(st.integers(), min_size=5))(lambda numbers: None)()
    assert ours.called
    assert cache


@settings(max_examples=1)
@given(st.none())
def test_a_search_may_run_inside_a_hypothesis_test(nothing):
    assert falsify(trial(), st.integers(0, 9), lambda _: errored("Always."), 1)[0] == 0


def test_a_property_can_ask_only_about_the_claims_that_the_spec_links():
    assert trial(causal.no_future).verdict(output.shape) == "pass"
    with pytest.raises(LookupError, match="neither rests on"):
        trial(output.shape).verdict(padding.finite)


@pytest.mark.parametrize("claim", CLAIMS.values(), ids=CLAIMS)
def test_links_between_claims_exist_and_do_not_loop(claim):
    assert claim not in CLAIMS.dependencies(claim)
    assert set(claim.despite) <= {below.id for below in CLAIMS.foundations(claim)}
