"""Losses, accumulation and short rows as users write them: what passes, and what is said."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

import redkey
from redkey_impl.objectives.cross_entropy import cross_entropy, token_losses
from redkey_properties.losses.harness.case import random_logits
from redkey_properties.reference import objectives as toy
from redkey_properties.selftest.catalogue import specimens

SPECIMENS = {specimen.name: specimen for specimen in specimens()}


def results(subject, *claims):
    report = redkey.check(subject, claims=claims, profile="quick")
    return {found.claim: found for found in report.results}


def broken(subject, *claims):
    """By claim, all that is said of it."""
    return {
        claim: " ".join([found.message, *found.notes])
        for claim, found in results(subject, *claims).items()
        if found.verdict.broken
    }


def failure(subject, *claims):
    [found] = (each for each in results(subject, *claims).values() if each.verdict.broken)
    return found


@pytest.mark.parametrize(
    ("name", "cause", "value"),
    [
        ("mean_over_all_positions", "loss.over_positions", ""),
        ("row_means_not_declared", "loss.row_mean", ""),
        ("step_is_a_mean_of_means", "loss.mean_of_means", "of 2 rows"),
        ("mean_of_block_means", "loss.mean_of_means", "512 columns"),
        ("loss_divided_by_steps", "loss.constant_factor", "1/8"),
        ("step_weights_an_empty_mean", "loss.empty_mean", ""),
        ("num_items_in_batch_ignored", "loss.own_count", ""),
        ("total_and_steps_both_divide", "loss.constant_factor", "1/4"),
        ("mean_rescaled_to_the_total", "loss.empty_mean", ""),
    ],
)
def test_one_claim_fails_and_names_the_cause(name, cause, value):
    found = failure(SPECIMENS[name].build())
    assert (found.claim, found.causes) == (SPECIMENS[name].breaks, (cause,))
    assert value in found.notes[-1]


def test_a_failure_shows_the_smallest_batch():
    [shown] = failure(SPECIMENS["loss_divided_by_steps"].build(), "loss.cross_entropy").evidence
    assert {name: len(row) for name, row in shown.rows.items()} == {
        "labels[0]": 1,
        "logits[0,0]": 2,
    }


def test_a_mean_of_means_over_a_number_of_steps_is_named_with_its_factor():
    def step(logits, labels):
        parts = zip(np.array_split(logits, 3), np.array_split(labels, 3), strict=True)
        return sum(cross_entropy(*part) / 3 for part in parts if (part[1] >= 0).any())

    found = failure(redkey.Loss(step, shifts=False))
    assert found.causes == ("loss.sum_of_means",)
    assert "3 micro-batches" in found.notes[-1]
    assert "0.333" in found.notes[-1]


@pytest.mark.slow
def test_a_mean_of_large_means_is_named_with_a_wide_vocabulary():
    step = replace(SPECIMENS["step_is_a_mean_of_large_means"].build(), vocab_size=5000)
    assert "16 rows" in failure(step, "loss.denominator").notes[-1]


def test_smoothed_labels_are_given_no_such_name():
    def smoothed(logits, labels):
        others = np.where(labels < 0, labels, 0)
        return 0.9 * cross_entropy(logits, labels) + 0.1 * cross_entropy(logits, others)

    assert failure(redkey.Loss(smoothed, shifts=False), "loss.cross_entropy").causes == ()


def test_a_wrong_denominator_is_found_among_terms_that_are_wrong_too():
    def squared(logits, labels):
        return (token_losses(logits, labels) ** 2).mean()

    found = failure(redkey.Loss(squared, shifts=False))
    assert (found.claim, found.causes) == ("loss.denominator", ())


@pytest.mark.parametrize(
    ("name", "skipped"),
    [
        ("loss_with_num_items_in_batch", []),
        ("loss_of_two_classes", ["loss.micro_batches", "loss.no_labels"]),
    ],
)
def test_every_claim_is_decided_that_can_be(name, skipped):
    found = results(SPECIMENS[name].build())
    others = {claim: each.verdict for claim, each in found.items() if each.verdict != "pass"}
    assert others == dict.fromkeys(skipped, "skipped")


def test_a_model_whose_labels_come_shifted_is_told_what_to_declare():
    declared = SPECIMENS["model_whose_labels_come_shifted"].build()
    found = failure(replace(declared, shifts=True), "loss.own_logits")
    assert found.causes == ("loss.not_shifted",)
    assert "shifts=False" in found.notes[-1]
    assert results(declared, "loss.own_logits")["loss.own_logits"].verdict == "pass"


def test_row_by_row_pads_with_the_declared_label():
    def mask_row(row):
        chosen = np.array([random.random() < 0.15 for _ in row])
        return np.where(chosen, 3, row), np.where(chosen, row, 0)

    facts = {"vocab_size": 100, "mask_id": 3, "pad_id": 0, "split": (1, 0, 0), "max_length": 16}
    masker = redkey.Masker(redkey.row_by_row(mask_row), ignore_label=0, **facts)
    assert results(masker, "mlm.specials")["mlm.specials"].verdict == "pass"
    [said] = broken(replace(masker, ignore_label=-100), "mlm.labels").values()
    assert "declare ignore_label=0" in said


def refusing(function, least):
    def strict(ids):
        if (len(ids) if ids.ndim == 1 else (ids != toy.PAD).sum(axis=1).min()) < least:
            raise ValueError("too short")
        return function(ids)

    return strict


KINDS = [(toy.masker, toy.mask), (toy.corrupter, toy.corrupt), (toy.denoiser, toy.denoise)]


@pytest.mark.parametrize(("build", "function"), KINDS)
@pytest.mark.parametrize(
    ("least", "most"),
    [
        (40, 64),
        pytest.param(128, 128, marks=pytest.mark.slow),
        pytest.param(700, 900, marks=pytest.mark.slow),
    ],
)
def test_no_row_is_shorter_than_is_declared(build, function, least, most):
    subject = build(refusing(function, least), max_length=most)
    [said] = broken(subject, "*.output").values()
    assert "declare min_length" in said
    found = results(replace(subject, min_length=least))
    assert not any(each.verdict.broken for each in found.values())
    undecided = {claim for claim, each in found.items() if each.verdict == "inconclusive"}
    assert undecided <= {"span.random"}  # the quick profile has too few short texts for that


def test_a_masker_of_pairs_is_told_what_to_declare():
    masker = replace(SPECIMENS["masker_of_pairs_only"].build(), max_length=32)
    [said] = broken(replace(masker, only_pairs=False), "mlm.output").values()
    assert "declare only_pairs=True" in said
    assert not broken(masker)


def test_own_claims_draw_pairs_of_the_declared_length():
    masker = replace(SPECIMENS["masker_of_pairs_only"].build(), min_length=9)

    @settings(max_examples=10)
    @given(redkey.strategies.padded_batches(masker, max_length=12))
    def holds(batch):
        assert batch.keep.sum(axis=1).min() >= 9
        assert ((batch.ids == toy.SEP).sum(axis=1) == 2).all()

    holds()


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (partial(toy.masker, min_length=2000), "above max_length"),
        (partial(toy.batcher, min_length=0), "at least 1"),
        (partial(toy.denoiser, min_length=200, vocab_size=100), "vocabulary can fill"),
        (partial(toy.masker, only_pairs=True, sep_id=None), "needs sep_id"),
        (partial(toy.masker, only_pairs=True, max_length=4), "at least 5"),
        (partial(toy.loss, vocab_size=1), "at least 2"),
        (partial(toy.loss, vocab_size=2, ignore_label=0), "at least 3"),
        (
            partial(redkey.EncoderDecoder, print, vocab_size=9, max_length=9, shifts=True),
            "shifts can't be True",
        ),
    ],
)
def test_impossible_declarations_are_refused(build, complaint):
    with pytest.raises(redkey.UsageError, match=complaint):
        build()


def test_no_two_positions_share_their_logits_in_a_wide_vocabulary():
    logits = random_logits(np.random.default_rng(0), (4, 9, 5000))
    assert len(np.unique(logits.reshape(36, 5000), axis=0)) == 36
