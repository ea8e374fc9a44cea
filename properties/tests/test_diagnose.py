"""The search for a cause: its budget, its parts, and that it never costs a failure its verdict."""

from dataclasses import replace

import pytest

from redkey_impl.models import tiny_model
from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.judges.judge import failure
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.ports.causes import CAUSES, altered, attention, norms, wiring
from redkey_properties.ports.causes.table import Part
from redkey_properties.ports.checkpoints.reference import ReferenceSuite
from redkey_properties.ports.diagnosis.departure import Departure
from redkey_properties.ports.harness.comparison import Comparison, OracleOutput
from redkey_properties.selftest.catalogue.originals import beside
from redkey_spec.claims import numerics

FAILURE = failure("It departs.")


def departure(*faults):
    checkpoint = ReferenceSuite("gpt2", 0).ordinary()
    expected = OracleOutput(checkpoint, checkpoint.inputs(()), logits=True)
    outputs = expected.rounded("float32", faults)
    return Departure([Comparison(expected, outputs, expected.noise("float32"))])


def causes_among(search, part):
    return diagnose(FAILURE, search.oracle.causes, search, budget=10_000, parts=[part]).causes


def test_each_cause_of_the_table_has_an_id_of_its_own():
    assert len({cause.id for cause in CAUSES}) == len(CAUSES)


@pytest.mark.parametrize(
    ("keywords", "causes"),
    [({}, ("some.number",)), ({"budget": 5}, ()), ({"parts": ["other"]}, ())],
)
def test_values_are_tried_in_order_within_the_budget_and_the_parts(keywords, causes):
    cause = Cause("some.number", "it is {value}", int.__eq__, lambda _: range(9), parts=["own"])
    assert diagnose(FAILURE, [cause], 5, **keywords).causes == causes


def test_a_search_in_one_part_is_shorter_and_names_no_cause_of_another():
    fault = wiring.activation(("gelu_tanh", "relu"))
    whole, narrowed, elsewhere = (departure(fault) for _ in range(3))
    assert whole.searched(FAILURE).causes == ("activation.other",)
    assert causes_among(narrowed, Part.FEED_FORWARD) == ("activation.other",)
    assert narrowed.runs < whole.runs / 2
    assert causes_among(elsewhere, Part.POSITION) == ()


def test_a_cause_that_is_right_as_it_is_ends_the_search():
    search = departure(attention.scale_rule(("", "1 (no scaling)")))
    assert search.searched(FAILURE).causes == ("attention.scale_rule",)
    assert search.runs < len(search.guesses(search.oracle.causes, second=False))


def test_a_value_is_fitted_unless_the_budget_ends_first():
    ample, scant = (departure(norms.epsilon(3e-3)) for _ in range(2))
    assert ample.searched(FAILURE).causes == ("norm.epsilon",)
    assert (ample.found[0][0].value, ample.cut_short) == (3e-3, False)
    assert scant.searched(FAILURE, runs=30).causes == ()
    assert (scant.runs, scant.cut_short) == (30, True)


def test_a_diagnosis_that_raises_leaves_the_failure(monkeypatch):
    original = tiny_model("gpt2", layers=1)
    subject = beside(altered(original, [attention.scale_factor(2.0)]), original)

    def result():
        return SubjectRun(replace(subject), Options(profile="quick")).result(numerics.original)

    assert "attention.scale_factor" in result().causes
    monkeypatch.setattr(Departure, "search", lambda *_: 1 / 0)
    assert (result().verdict, result().causes) == ("fail", ())
