"""Data subjects as users write them: what is refused, what is recognised, and what is said."""

import random
import runpy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import redkey
from redkey_properties.data.harness.cases import CollatorCases
from redkey_properties.reference import objectives as toy
from redkey_properties.selftest.catalogue import specimens
from redkey_spec.evidence import Rate, Rows

SPECIMENS = {specimen.name: specimen for specimen in specimens()}


def result(subject, claim, profile="quick"):
    [found] = redkey.check(subject, claims=[claim], profile=profile).results
    return found


def broken(subject, profile="quick"):
    results = redkey.check(subject, profile=profile).results
    return {found.claim: found for found in results if found.verdict in ("fail", "error")}


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (partial(toy.masker, split=(0.8, 0.1, 0.2)), "sum to 1"),
        (partial(toy.masker, rate=15), "such as 0.15"),
        (partial(toy.masker, ignore_label=9), "also an ordinary token"),
        (partial(toy.masker, lambda ids, word: ids), "Did you mean words"),
        (partial(toy.corrupter, sentinel_ids=[9, 9]), "none twice"),
        (partial(toy.denoiser, stop_id=None), "needs stop_id"),
        (partial(toy.batcher, loss=3), "must be a function"),
        (partial(toy.loss, shifts="yes"), "True or False"),
        (
            partial(redkey.Decoder, abs, vocab_size=9, max_length=9, loss=max, ignore_label=None),
            "ignore_label must be whole",
        ),
        (partial(toy.loss, reduction="avg"), "Choose from: mean, sum, row_mean"),
        (partial(redkey.Batches, "train.npz"), "recorded_batches"),
        (partial(redkey.Batches, [], mask_id=9, vocab_size=5), "not an id"),
    ],
)
def test_impossible_declarations_are_refused(build, complaint):
    with pytest.raises(redkey.UsageError, match=complaint):
        build()


@pytest.mark.parametrize("build", [toy.masker, toy.batcher, toy.corrupter, toy.denoiser, toy.loss])
@pytest.mark.parametrize(
    "returned",
    [None, "text", (None, None), ([[1], [2, 3]],) * 2, (np.full((1, 3), np.nan),) * 2, np.nan],
    ids=["None", "text", "Nones", "ragged", "floats", "NaN"],
)
def test_malformed_output_is_one_fail(build, returned):
    [(claim, found)] = broken(build(lambda *_: returned)).items()
    assert claim.endswith(".output")
    assert found.verdict == "fail"


@pytest.mark.parametrize(
    ("name", "claim", "variant"),
    [
        ("masker_as_released", "mlm.rate", ""),
        ("masker_rounding_at_random", "mlm.rate", "randomly_rounded"),
        ("masker_rounding_up", "mlm.rate", "rounded_up"),
        ("masker_with_floor_and_cap", "mlm.rate", ""),
        ("batcher_scoring_the_first_token", "clm.padding", "first_token"),
        ("spans_as_released", "span.sentinels", "no_closing_sentinel"),
        ("spans_rolled", "span.sentinels", "no_opening_sentinel"),
        ("single_tokens_removed", "span.length", "single_tokens"),
        ("infilled_spans_overlap", "denoise.density", "overlapping_spans"),
    ],
)
def test_a_convention_is_named(name, claim, variant):
    found = result(SPECIMENS[name].build(), claim)
    assert (found.verdict, found.variant) == ("variant" if variant else "pass", variant)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("labels_copied_after_masking", "mlm.copied_late"),
        ("padding_assumed_on_right", "mlm.left_padding"),
        ("padding_selected", None),
        ("cap_not_declared", "mlm.cap"),
        ("count_includes_padding", "mlm.padding_counted"),
        ("lowest_id_taken_for_special", "mlm.spared_id"),
        ("pair_labels_flipped", "nsp.polarity"),
        ("batch_shifted_twice", "clm.shifted_twice"),
        ("pipeline_shifts_twice", "clm.shifted_twice"),
        ("shift_labels_not_shifted", "clm.not_shifted"),
        ("token_zero_unscored", None),
        ("eos_dropped_with_padding", "clm.eos_is_pad"),
        ("pipeline_drops_eos", "clm.eos_is_pad"),
        ("end_of_turn_unscored", None),
        ("batcher_and_loss_both_shift", "clm.both_or_neither"),
    ],
)
def test_a_cause_is_named_if_it_fits(name, cause):
    found = result(SPECIMENS[name].build(), SPECIMENS[name].breaks)
    assert (found.verdict, found.causes) == ("fail", (cause,) if cause else ())


@pytest.mark.parametrize(
    ("name", "undeclared", "claim", "cause"),
    [
        ("batcher_with_bos", {"special_ids": ()}, "clm.inputs", "clm.start_token"),
        ("single_tokens_removed", {"mean_span": 3}, "span.length", "span.single_draws"),
    ],
)
def test_a_missing_declaration_is_a_cause(name, undeclared, claim, cause):
    assert result(replace(SPECIMENS[name].build(), **undeclared), claim).causes == (cause,)


def test_packed_rows_are_told_apart_though_one_opens_another():
    assert not broken(
        replace(SPECIMENS["batcher_packing_in_pairs"].build(), vocab_size=5, max_length=6)
    )


def test_tokens_shrink_as_well_as_shapes():
    [shown] = result(SPECIMENS["batch_shifted_twice"].build(), "clm.shift").evidence
    assert shown.rows == {"inputs": [1, 2], "labels": [toy.EOS, -100], "expected": [2, toy.EOS]}


def test_a_counterexample_is_the_smallest():
    found = result(SPECIMENS["padding_selected"].build(), "mlm.specials")
    [shown] = [item for item in found.evidence if isinstance(item, Rows)]
    assert len(shown.rows["ids"]) == 4
    assert shown.rows["ids"][shown.marked[0]] == toy.PAD


@pytest.mark.parametrize("name", ["runs_taken_for_padding", "blank_rows_wiped"])
def test_only_a_drawn_case_finds_it(name, monkeypatch):
    fault = SPECIMENS[name]
    assert result(fault.build(), fault.breaks, "default").verdict == "fail"
    monkeypatch.setattr(CollatorCases, "strategy", lambda cases: None)
    assert result(fault.build(), fault.breaks, "default").verdict == "pass"


def test_the_default_profile_sees_half_a_point():
    found = result(toy.masker(), "mlm.rate", "default")
    overall = next(item for item in found.evidence if isinstance(item, Rate))
    assert overall.low < 0.15 < overall.high
    assert overall.detectable < 0.005


def test_a_seed_repeats_and_a_claim_stands_alone():
    whole = redkey.check(toy.masker(), profile="quick").results
    assert result(toy.masker(), "mlm.split") in whole


def test_the_released_sampler_on_short_texts_is_no_repeat():
    assert not broken(toy.corrupter(max_length=16))


def test_a_wrong_count_is_caught_with_few_sentinels():
    corrupt = partial(toy.corrupt, density=0.145, max_spans=7)
    subject = toy.corrupter(corrupt, sentinel_ids=toy.SENTINELS[:8], max_length=128)
    assert result(subject, "span.density", "default").verdict == "fail"


def test_one_row_at_a_time_with_positions_and_ids():
    def mask_row(tokens):
        candidates = [place for place, token in enumerate(tokens) if token > toy.MASK]
        places = random.sample(candidates, max(1, round(0.15 * len(candidates))))
        masked = [toy.MASK if place in places else token for place, token in enumerate(tokens)]
        return masked, places, [tokens[place] for place in places]

    subject = toy.masker(redkey.row_by_row(mask_row, -1), split=(1, 0, 0), ignore_label=-1)
    assert result(subject, "mlm.positions").verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("build", [toy.masker, toy.batcher, toy.corrupter])
def test_a_million_positions(build):
    assert not broken(build(max_length=1_000_000))


def test_the_example_finds_the_dropped_eos():
    example = runpy.run_path(Path(__file__).parents[1] / "examples/training_data.py")
    assert redkey.check(example["good"], profile="quick").ok
    assert list(broken(example["drops_eos"])) == ["clm.eos"]


def test_only_a_skip_for_which_nothing_could_be_added_does_not_apply():
    windows = np.random.default_rng(0).integers(1000, size=(50, 8, 65))
    subject = redkey.Batches([(ids[:, :-1], ids[:, 1:]) for ids in windows], shifts=True)
    results = redkey.check(subject, claims=["mlm", "packed"], profile="quick").results
    skips = {(result.topic, result.applies) for result in results if result.verdict == "skipped"}
    assert skips >= {("mlm", False), ("packed", True)}
    assert ("mlm", True) not in skips
