"""The data claims: their rules on worked examples, their statements, and Hypothesis's part."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import currently_in_test_context

from redkey_properties import frameworks
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference import objectives as toy
from redkey_properties.selftest.catalogue.data.losses import model_with_its_own_loss
from redkey_properties.subjects.batches import Batches
from redkey_spec.claims import CLAIMS, clm, denoise, loss, mlm, span
from redkey_spec.facts import UNSCORED
from redkey_spec.relations import all_hold
from redkey_spec.row_counts import Counting, Histogram


def whole_word_masker(**facts):
    return toy.masker(lambda ids, words: toy.mask(ids, rate=1), rate=1, **facts)


EXACT = {
    "mlm.output mlm.labels mlm.specials mlm.untouched mlm.whole_words": whole_word_masker(
        max_length=8
    ),
    "nsp.layout nsp.segments nsp.positives nsp.negatives": toy.pair_sampler(vocab_size=300),
    "clm": toy.batcher(max_length=8, loss=toy.loss()),
    "span.output span.eos span.no_leak span.sentinels span.rebuilds span.decoder_input": (
        toy.corrupter(max_length=8)
    ),
    "denoise.output denoise.target denoise.source": toy.denoiser(max_length=8),
    " ".join(c.id for c in CLAIMS.select(["loss"]) if c is not loss.own_logits): toy.loss(),
    "loss.own_logits": model_with_its_own_loss(),
}


def calls_by_hypothesis(subject, claims, profile):
    """For each of the claims, how often the subject was called from within Hypothesis."""
    calls = Counter()

    def watch(claim):
        calls[claim.id] += currently_in_test_context()
        return nullcontext()

    results = SubjectRun(subject, Options(profile=profile, claims=claims), watch=watch).run()
    assert all(result.verdict.held for result in results)
    return {result.claim: calls[result.claim] for result in results}


@pytest.mark.parametrize("arrays", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize("claims", EXACT, ids=lambda claims: claims.split()[0])
def test_every_exact_claim_is_tried_on_drawn_examples(claims, arrays, monkeypatch):
    hand_over = frameworks.hand_over  # JAX's few shapes, without JAX
    monkeypatch.setattr(frameworks, "hand_over", lambda value, *_: hand_over(value, "numpy"))
    subject = replace(EXACT[claims], arrays=arrays)
    calls = calls_by_hypothesis(subject, tuple(claims.split()), "quick")
    assert [claim for claim in calls if not calls[claim]] == []


@pytest.mark.slow
def test_the_thorough_profile_draws_many():
    assert calls_by_hypothesis(toy.loss(), ("loss.output",), "thorough")["loss.output"] > 100


@pytest.mark.parametrize(
    ("claim", "subject", "said"),
    [
        (mlm.rate, toy.masker(), "15% of the tokens are selected"),
        (mlm.rate, toy.masker(rate=0.4), "40% of the tokens are selected"),
        (mlm.rate, Batches([], rate=0.125), "12.5% of the tokens are selected"),
        (
            mlm.split,
            toy.masker(split=(0.1, 0.8, 0.1)),
            "(10%), a random token (80%), or stays (10%)",
        ),
        (
            mlm.split,
            Batches([], split=(0.5, 0.3, 0.2)),
            "(50%), a random token (30%), or stays (20%)",
        ),
        (span.density, toy.corrupter(density=0.5), "50% of the tokens are removed"),
        (span.length, toy.corrupter(mean_span=1), "has 1 token on average"),
        (denoise.density, toy.denoiser(density=0.15), "15% of the tokens are removed"),
        (denoise.infilling, toy.denoiser(mean_span=3.5), "A span of 3.5 tokens"),
    ],
)
def test_a_statement_has_the_declared_figures(claim, subject, said):
    assert said in claim.statement_for(subject)


def test_a_result_is_about_the_declared_rate():
    subject = toy.masker(rate=0.4, max_length=64)  # it selects 15%
    result = SubjectRun(subject, Options(profile="quick")).result(mlm.rate)
    assert result.statement.startswith("40% of the tokens")
    assert (result.verdict, result.evidence[0].expected) == ("fail", 0.4)


def test_berts_released_count_is_one_of_the_counts():
    seen = Histogram.of([1, 8, 510], 2, 0, 0)  # with CLS and SEP: 0.45, 1.5 and 76.8
    counts = mlm.ways_to_count(seen, 0.15, max_predictions=20)
    [released] = [c for c in counts if c.way is Counting.NEAREST and c.with_specials and c.floor]
    assert (released.fewest.tolist(), released.most.tolist()) == ([1, 1, 20], [1, 2, 20])


@pytest.mark.parametrize(
    ("target", "closes"), [([90, 2, 3, 91, 6, 92, 0], True), ([90, 2, 3, 91, 6, 0], False)]
)
def test_both_layouts_of_t5_rebuild_the_text(target, closes):
    source, text = np.array([1, 90, 4, 5, 91, 0]), np.arange(1, 7)
    example = span.SpanExample(source, np.array(target), np.arange(90, 99), eos_id=0, text=text)
    assert all_hold(
        [*span.eos(example, True), *span.sentinels(example), *span.rebuilds(example, text)]
    )
    assert example.closes == closes


def test_labels_are_the_next_tokens():
    text = np.array([[7, 8, 9, 4]])
    inputs = text[:, :-1]
    assert clm.shift(text, inputs, text[:, 1:], shifts=True, untold=False).holds.all()
    assert not clm.shift(text, inputs, inputs, shifts=True, untold=False).holds.any()


@pytest.mark.parametrize(("reduction", "bits"), [("sum", 4), ("mean", 4 / 3), ("row_mean", 3 / 2)])
def test_the_cross_entropy_by_hand(reduction, bits):
    logits = np.log(np.tile([0.5, 0.25, 0.25], (2, 2, 1))) + 1000
    inputs = loss.LossInputs(logits, np.array([[0, 0], [1, UNSCORED]]), False, reduction)
    assert inputs.cross_entropy == pytest.approx(bits * np.log(2))
