"""A failure says when it happens, and what probably causes it."""

import re

import pytest

from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.selftest.catalogue import specimens
from redkey_spec.claims import CLAIMS

pytestmark = pytest.mark.slow

SPECIMENS = {specimen.name: specimen for specimen in specimens()}


def result_of(name, claim=None, profile="default"):
    specimen = SPECIMENS[name]
    subject_run = SubjectRun(specimen.build(), Options(profile=profile))
    return subject_run.result(CLAIMS[claim or specimen.breaks])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("diagonal_off_by_one", "mask.off_by_one"),
        ("no_causal_mask", "mask.missing"),
        ("triangle_transposed", "mask.transposed"),
        ("unmasked_with_padding", "mask.missing"),
        ("causal_encoder", "mask.causal_in_encoder"),
        ("positions_restart_in_cache", "cache.positions_restart"),
        ("chunk_unmasked_after_cache", "cache.chunk_leaks"),
        ("window_one_too_short_in_two_layers", "mask.window_too_narrow"),
        ("repeated_four_grams_banned", "generation.penalty"),
        ("cached_positions_off_by_one", "cache.position_low"),
        ("dropout_left_on", "drift.random"),
        ("packed_positions_run_on", "positions.run_on"),
        ("source_memo_ignores_the_mask", "memo.no_mask"),
        # These resemble a known cause, which does not reproduce them.
        ("cached_buckets_are_two_way", ""),
        ("chunk_shares_one_position", ""),
        ("faint_jitter_left_on", ""),
        ("later_documents_scaled", ""),
    ],
)
def test_the_cause_is_named_and_no_other(name, cause):
    assert list(result_of(name).causes) == cause.split()


@pytest.mark.parametrize(
    ("name", "trigger", "other"),
    [
        ("unmasked_with_padding", "padding", "length"),
        ("unmasked_with_positions", "`positions`", "padding"),
        ("unmasked_when_batch_equals_length", "batch size", "`keep`"),
        ("leak_at_block_edge", "65", "padding"),
        ("chunk_unmasked_after_cache", "one token at a time", "padding"),
        ("blocks_do_not_look_back", "`chunk=`", "padding"),
    ],
)
def test_the_notes_name_the_trigger_and_no_other(name, trigger, other):
    notes = " ".join(result_of(name).notes)
    assert trigger in notes
    assert other not in notes


def test_a_pass_states_its_coverage():
    message = result_of("plain_gpt2", "causal.no_future").message
    assert "2 to 64 tokens" in message
    assert "Every cut was tried at length 64" in message


def test_rows_that_share_int8_scales_are_not_passed_as_independent():
    assert result_of("in_dynamic_int8", "batch.independent", "quick").verdict == "inconclusive"


def test_the_row_that_failed_is_shown_even_in_a_wide_batch():
    result = result_of("first_micro_batchs_mask_for_all")
    row = int(re.search(r"of row (\d+)", result.message)[1])
    assert row >= 32
    assert f"ids[{row}]" in result.evidence[0].rows


@pytest.mark.parametrize(
    ("name", "claim", "variant"),
    [
        ("packed_decoder_with_running_positions", "packing.alone", "running_positions"),
        ("packed_encoder_with_running_positions", "packing.alone", "running_positions"),
        ("alibi", "positions.given", "distance_by_slot"),
        ("rotary_decoder_by_slot", "positions.given", "distance_by_slot"),
        ("rotary_encoder_by_slot", "positions.given", "distance_by_slot"),
        ("banned_tokens", "output.finite", "banned_tokens"),
        ("drifting_in_bfloat16", "determinism.repeats", "rounding"),
    ],
)
def test_a_variant_whose_explanation_holds_is_granted(name, claim, variant):
    assert result_of(name, claim, "quick").variant == variant
