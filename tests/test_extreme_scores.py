"""`numerics.extremes`: honest ports pass, and no fault hides in a variant, a doubt or a skip."""

from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import redkey
from redkey_impl import checkpoints
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.ports.causes import attention, wiring
from redkey_properties.ports.causes.altering import overriding
from redkey_properties.reference.rounding import EMULATIONS
from redkey_properties.selftest.catalogue.ports import planted, tiled
from redkey_spec.claims import numerics
from redkey_spec.configs.presets import FAMILIES, tiny

PRECISIONS = ["float32", "tf32", "float16", "bfloat16", "int8"]
# Of today's decoders, those whose scores are shifted each in its own way.
TILED = [*zip(FAMILIES[:7], cycle(PRECISIONS)), ("llama", "bfloat16"), ("qwen3", "float32")]


def extremes(port, known=()):
    return SubjectRun(port, Options(profile="quick"), known=known).result(numerics.extremes)


def test_zeroed_heads_fail_though_the_mask_can_not_be_tried():
    def load(folder):
        model = replace(checkpoints.load(folder), ops=tiled(start=0))
        return lambda ids: model.forward(ids)

    result = extremes(redkey.Port(load, family="bert"))
    assert result.verdict == "fail"
    assert "all scores at -120" in result.message
    assert "It agrees with: all scores at 2,400 or 120" in result.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "precision"), TILED)
def test_only_right_tiles_pass(family, precision):
    def verdict(**slips):
        ops = tiled(precision, 128, **slips)
        return extremes(planted(family, ops=ops, precision=precision)).verdict

    assert (verdict(), verdict(start=0), verdict(filler=0)) == ("pass", "fail", "fail")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("part", ["encoder.0.attention", "decoder.0.attention", "decoder.0.cross"])
def test_one_faulty_attention_of_three_fails(family, part):
    def attend(plain, name, *rest):
        return (tiled("bfloat16", start=0).attend if name == part else plain)(name, *rest)

    ops = overriding(EMULATIONS["bfloat16"](), attend=attend)
    assert extremes(planted(family, ops=ops, precision="bfloat16")).verdict == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision"), [("bert", "float32"), ("gpt2", "int8"), ("t5", "bfloat16")]
)
def test_a_finite_mask_excuses_nothing_else(family, precision):
    def softmax(plain, name, scores):
        """Takes the lowest score of a row whose scores are far apart."""
        wide = np.ptp(scores, axis=-1, keepdims=True) > 5e4
        return plain(name, np.where(wide, -scores, scores))

    ops, mask = EMULATIONS[precision](), attention.mask_added(-1e4)
    honest = extremes(planted(family, mask, ops=ops, precision=precision))
    assert (honest.variant, "-10000" in honest.message) == ("finite_mask", True)
    faulty = planted(family, mask, ops=overriding(ops, softmax=softmax), precision=precision)
    assert extremes(faulty).verdict == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "mask"),
    [
        ("gpt2", attention.mask_set(-5e4)),
        ("roberta", attention.mask_added(-1e3)),
        ("bart", attention.mask_set(-1e4, "attention", stack="decoder")),
    ],
)
def test_other_finite_masks_are_variants(family, mask):
    assert extremes(planted(family, mask)).variant == "finite_mask"


@pytest.mark.slow
def test_a_cap_must_take_any_score():
    def soft_cap(_, name, x, cap):
        return cap * np.sinh(x / cap) / np.cosh(x / cap)

    result = extremes(planted("gemma2", ops=overriding(EMULATIONS["float32"](), soft_cap=soft_cap)))
    assert (result.verdict, "not finite" in result.message) == ("fail", True)


@pytest.mark.slow
def test_a_softmax_by_its_log_sum_exp_passes():
    def softmax(_, name, scores):
        total = np.logaddexp.reduce(scores.astype(np.float64), axis=-1, keepdims=True)
        return np.exp(scores - total.astype(np.float32))

    ops = overriding(EMULATIONS["float32"](), softmax=softmax)
    assert extremes(planted("gpt2", ops=ops)).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("known", "start", "verdict"),
    [
        (wiring.activation(("gelu", "gelu_tanh")), -np.inf, "pass"),
        (wiring.activation(("gelu", "gelu_tanh")), 0, "fail"),
        (wiring.transposed(place="output"), -np.inf, "inconclusive"),
    ],
)
def test_a_small_known_failure_leaves_it_decidable(known, start, verdict):
    port = planted("bert", known, ops=tiled(start=start))
    assert extremes(port, known=["numerics.values"]).verdict == verdict


@pytest.mark.parametrize("sizes", [{"max_length": 1}, {"vocab_size": 2}])
def test_a_config_too_small_to_check_is_refused(sizes):
    with pytest.raises(redkey.UsageError, match="Port: config"):
        planted("bert", config=tiny("bert", **sizes))


@pytest.mark.slow
@settings(max_examples=6, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    family=st.sampled_from(FAMILIES),
    max_length=st.integers(2, 4),
    vocab_size=st.integers(5, 7),
    heads=st.integers(1, 2),
    faulty=st.booleans(),
)
def test_a_port_of_a_tiny_size_gets_verdicts(family, faulty, **sizes):
    faults = [wiring.embedding_factor(1.5)] if faulty else []
    port = planted(family, *faults, config=tiny(family, layers=1, width=8, **sizes))
    results = redkey.check(port, profile="quick").results
    assert [result.message for result in results if result.verdict == "error"] == []
    failures = [r.claim for r in results if r.verdict == "fail" and r.claim.startswith("numerics")]
    assert failures == (["numerics.values"] if faulty else [])
