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
    ("name", "said", "unsaid"),
    [
        ("diagonal_off_by_one", "diagonal is off by one", "Holds"),
        ("no_causal_mask", "no causal mask", "Holds"),
        ("triangle_transposed", "transposed", "Holds"),
        ("unmasked_with_padding", "Holds without padding", "batch size equals"),
        ("unmasked_with_positions", "Holds without `positions`", "Holds without padding"),
        ("unmasked_when_batch_equals_length", "batch size equals the length", "`keep`"),
        ("leak_at_block_edge", "Holds at length", "padding"),
        ("causal_encoder", "a causal mask in the encoder", "Holds"),
        ("positions_restart_in_cache", "positions restart in the cache", "batch size"),
        ("chunk_unmasked_after_cache", "Holds one token at a time", "restart"),
        ("window_one_too_short_in_two_layers", "the reach is 14, not 12", "declare"),
        ("repeated_four_grams_banned", "a ban on repeats", "Holds"),
        ("cached_positions_off_by_one", "position is one too low", "restart"),
        ("cached_buckets_are_two_way", "Holds at length", "Likely cause"),
        ("chunk_unmasked_after_cache", "depends on a later token", "Likely cause"),
        ("chunk_shares_one_position", "Holds one token at a time", "later token"),
        ("dropout_left_on", "fixing the global generators stops", "dropout"),
        ("faint_jitter_left_on", "does not stop", "dropout"),
        ("packed_positions_run_on", "positions do not start again", "run on"),
        ("later_documents_scaled", "depend on its number", "Likely cause"),
        ("blocks_do_not_look_back", "`chunk=`", "Likely cause"),
        ("source_memo_ignores_the_mask", "the ids but not the mask", "first tokens"),
    ],
)
def test_the_notes_name_the_trigger_and_no_other(name, said, unsaid):
    notes = " ".join(result_of(name).notes)
    assert said in notes
    assert unsaid not in notes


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
