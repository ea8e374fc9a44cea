"""Losses, accumulation and short rows as users write them: what passes, and what is said."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings

import redkey
from redkey_impl.objectives.cross_entropy import cross_entropy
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


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("step_is_a_mean_of_means", "a mean of means, over micro-batches of 2 rows."),
        ("mean_of_block_means", "a mean of means, over blocks of 512 columns."),
        ("loss_divided_by_steps", "a constant factor of 1/8"),
        ("step_weights_an_empty_mean", "0 / 0"),
        ("num_items_in_batch_ignored", "a mean of means"),
        ("total_and_steps_both_divide", "a constant factor of 1/4"),
        ("mean_rescaled_to_the_total", "has the loss nan"),
        ("accumulates_a_mean_of_means", "a mean of means"),
        ("accumulates_a_mean_of_means_in_mixed_precision", "a mean of means"),
        ("accumulation_divided_by_steps_too", "a constant factor of 1/2"),
        ("gradients_cleared_in_the_loop", "Only the last micro-batch"),
    ],
)
def test_one_claim_fails_and_names_the_cause(name, said):
    [(claim, words)] = broken(SPECIMENS[name].build()).items()
    assert claim == SPECIMENS[name].breaks
    assert said in words


def test_a_mean_of_means_over_a_number_of_steps_is_named_with_its_factor():
    def step(logits, labels):
        parts = zip(np.array_split(logits, 3), np.array_split(labels, 3), strict=True)
        return sum(cross_entropy(*part) / 3 for part in parts if (part[1] >= 0).any())

    [said] = broken(redkey.Loss(step, shifts=False)).values()
    assert "over 3 micro-batches" in said
    assert "mean of means does, times 0.333." in said


@pytest.mark.slow
def test_a_mean_of_large_means_is_named_with_a_wide_vocabulary():
    step = replace(SPECIMENS["step_is_a_mean_of_large_means"].build(), vocab_size=5000)
    assert "micro-batches of 16 rows" in broken(step, "loss.denominator")["loss.denominator"]


def test_smoothed_labels_are_given_no_such_name():
    def smoothed(logits, labels):
        others = np.where(labels < 0, labels, 0)
        return 0.9 * cross_entropy(logits, labels) + 0.1 * cross_entropy(logits, others)

    [said] = broken(redkey.Loss(smoothed, shifts=False), "loss.cross_entropy").values()
    assert "factor" not in said
    assert "means" not in said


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
    [said] = broken(replace(declared, shifts=True), "loss.own_logits").values()
    assert "declare shifts=False" in said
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
