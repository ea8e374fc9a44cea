"""The suite against its own catalogue, and the judge that scores it."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from redkey_impl.models import Gpt
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.models.harness import budget
from redkey_properties.models.harness.cases import ModelCases
from redkey_properties.reference.rounding import Bfloat16
from redkey_properties.selftest import power
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.selftest.catalogue.models import drawn
from redkey_properties.selftest.catalogue.models.coarse import order_blind_decoder
from redkey_properties.selftest.catalogue.models.kit import delayed, tiny, with_mixing
from redkey_properties.selftest.usual_tests import usual_tests_fail
from redkey_spec.claims import CLAIMS, causal, loss, positions
from redkey_spec.errors import UsageError
from redkey_spec.relations import Different, Exact, Moved, Same, Share, Unmoved

SPECIMENS = {specimen.name: specimen for specimen in specimens()}
FAULTS = [name for name, specimen in SPECIMENS.items() if specimen.breaks]
FIRST_FAULT = {SPECIMENS[name].breaks: name for name in reversed(FAULTS)}  # of each claim
QUICK = Options(profile="quick")


def module_of(specimen):
    return getattr(specimen.build, "func", specimen.build).__module__


def verdict_of(name, options):
    fault = SPECIMENS[name]
    return SubjectRun(fault.build(), options).result(CLAIMS[fault.breaks]).verdict


def test_a_fault_is_planted_against_each_claim():
    assert set(FIRST_FAULT) == set(CLAIMS)


@pytest.mark.slow
@pytest.mark.parametrize("name", SPECIMENS)
def test_a_specimen_is_judged_rightly(name):
    """One in six is judged as `redkey power` judges all.

    Any other fault meets its own claim alone, and any other honest one the quick profile.
    """
    specimen = SPECIMENS[name]
    cheaper = Options(claims=(specimen.breaks,)) if specimen.breaks else QUICK
    judgement = power.judge(specimen, cheaper if zlib.crc32(name.encode()) % 6 else Options())
    assert judgement["right"], judgement["mistake"]


MODEL_FAULTS = [name for name in FAULTS if ".catalogue.models." in module_of(SPECIMENS[name])]


# On a CPU, a large model can't afford the call that shows this one.
NEEDS_A_GPU = "large_call_split_wrongly"


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_FAULTS)
def test_a_fault_is_caught_with_the_few_calls_of_a_large_model(name, monkeypatch):
    """Llama 3's size and Gemma's vocabulary leave no more than any real model gets."""
    if name == NEEDS_A_GPU:
        monkeypatch.setattr(budget, "device_type", lambda _: "cuda")
    plain = budget.Budget.__init__
    monkeypatch.setattr(budget, "size_of", lambda model: 8_000_000_000)
    monkeypatch.setattr(
        budget.Budget, "__init__", lambda self, trial, _: plain(self, trial, lambda: 256_000)
    )
    assert verdict_of(name, Options()) == "fail"


def made_to_hold(given):
    """What a rule gave, in the same form, with nothing left that could be broken."""
    match given:
        case Exact():
            return given._replace(holds=np.ones_like(given.holds, bool))
        case Same():
            return given._replace(one=np.ones_like(given.one), other=np.ones_like(given.one))
        case Share():
            return given._replace(least=0, most=1)
        case Different() | Moved() | Unmoved():
            return Exact(True)
    return map(made_to_hold, given)


@pytest.fixture
def rules_that_always_hold(monkeypatch):
    def holding(rule):
        return lambda *arguments, **keywords: made_to_hold(rule(*arguments, **keywords))

    for claim in CLAIMS.values():
        for each in claim, *claim.clauses:
            monkeypatch.setitem(vars(each), "rule", holding(each.rule))


@pytest.mark.slow
@pytest.mark.parametrize("name", dict.fromkeys([*FIRST_FAULT.values(), *FAULTS[::5]]))
def test_only_a_rule_can_fail_a_claim(name, rules_that_always_hold):
    assert verdict_of(name, QUICK) != "fail"


@pytest.mark.parametrize(
    "name", [name for name in FAULTS if SPECIMENS[name].build.__module__ == drawn.__name__]
)
@pytest.mark.slow
def test_only_a_drawn_case_finds_it(name, monkeypatch):
    assert verdict_of(name, Options()) == "fail"
    monkeypatch.setattr(ModelCases, "strategy", lambda cases: None)
    assert verdict_of(name, Options()) == "pass"


def test_tokens_shrink_as_well_as_shapes():
    result = SubjectRun(SPECIMENS["diagonal_off_by_one"].build(), QUICK).result(causal.no_future)
    assert result.evidence[0].rows == {"ids": [0, 0], "ids changed": [0, 2]}  # 1 is reserved
    assert result.causes == ("mask.off_by_one",)


@pytest.mark.slow
def test_a_leak_below_the_rounding_of_bfloat16_never_passes():
    model = tiny(Gpt, Bfloat16())
    subject = with_mixing(model, lambda x: 1e-3 * delayed(x, -1), precision="bfloat16")
    assert SubjectRun(subject, Options()).result(causal.no_future).verdict in (
        "fail",
        "inconclusive",
    )


@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("precision", ["int8", "int8-rows", "int8-blocks"])
@pytest.mark.slow
def test_rounding_by_the_order_of_sums_hides_no_lack_of_positions(precision, seed):
    run = SubjectRun(order_blind_decoder(precision), Options(seed))
    assert run.result(positions.order).verdict == "fail"


@pytest.mark.parametrize("seed", range(6))
def test_a_label_that_fits_by_chance_is_not_called_a_shift(seed):
    run = SubjectRun(SPECIMENS["mean_of_means_with_labels_of_other_rows"].build(), Options(seed))
    assert run.result(loss.rows).verdict == "fail"


def test_every_specimen_is_described():
    assert [name for name, specimen in SPECIMENS.items() if not specimen.description] == []


@pytest.mark.parametrize(
    ("name", "label", "mistake"),
    [
        ("no_causal_mask", {}, ""),
        ("no_causal_mask", {"breaks": ""}, "false alarm: causal.no_future"),
        ("no_causal_mask", {"breaks": "cache.steps"}, "missed: cache.steps is inconclusive"),
        ("no_causal_mask", {"breaks": "mlm.rate"}, "missed: mlm.rate is not tried"),
        ("mask_constant_too_small", {"also": ()}, "wrong topic: padding.unread"),
        ("causal_convolution", {"breaks": "causal.no_future"}, "missed: causal.no_future is pass"),
    ],
)
def test_the_judge_notices_a_false_label(name, label, mistake):
    options = replace(QUICK, claims=("causal.no_future", "padding.unread", "cache.steps"))
    judgement = power.judge(replace(SPECIMENS[name], **label), options)
    assert judgement["mistake"].startswith(mistake)
    assert judgement["right"] == (not mistake)


def test_an_honest_specimen_must_pass_something_that_matters():
    judgement = power.judge(SPECIMENS["plain_gpt2"], replace(QUICK, claims=("output",)))
    assert judgement["mistake"] == "no claim beyond output and determinism passed"


@pytest.mark.parametrize(
    ("name", "alarm"),
    [
        ("plain_bert", False),
        ("plain_gpt2", False),
        ("plain_t5", False),
        ("last_position_only", True),
        ("faint_jitter_left_on", True),
        ("diagonal_off_by_one", True),
        ("causal_encoder", True),
        ("padding_mask_ignored", True),
        ("relative_bias_ignores_cache", True),
        ("triangle_ends_at_128", False),
    ],
)
def test_the_usual_tests_catch_what_a_short_input_shows(name, alarm):
    assert usual_tests_fail(SPECIMENS[name].build(), seed=0) == alarm


def test_specimens_are_chosen_by_name_claim_or_topic():
    def names(*patterns, honest=False):
        return {specimen.name for specimen in power.choose(patterns, honest)}

    assert names("plain_gpt?") == {"plain_gpt1", "plain_gpt2"}
    assert "no_causal_mask" in names("causal.no_future") < names("causal") < names()
    assert names(honest=True) == set(SPECIMENS) - set(FAULTS)
    with pytest.raises(UsageError, match="no_causal_mask"):
        names("no_casual_mask")


def test_claims_that_no_fault_trips_are_listed():
    judgements = [
        {"breaks": "cache.steps", "failed": "cache.steps cache.fresh"},
        {"breaks": "", "failed": "cache.chunks"},  # a false alarm proves nothing
    ]
    assert set(CLAIMS) - set(power.untripped(judgements)) == {"cache.steps", "cache.fresh"}
