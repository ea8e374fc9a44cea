"""From text to answer: the causes that are named, the smallest texts, and the tokenizer."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redkey_impl.tokenizer import END, START
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference.texts import byte_pairs
from redkey_properties.selftest.catalogue import specimens, text_models, tokenizers
from redkey_properties.subjects.text import Tokenizer
from redkey_spec.claims import CLAIMS, tokenizer

SPECIMENS = {specimen.name: specimen for specimen in specimens()}
QUICK = Options(profile="quick")

CAUSES = {
    "two_start_tokens": "text.two_starts",
    "each_token_streamed_alone": "pieces.each_alone",
    "tokenizer_lower_cases": "text.lowercase",
    "tokenizer_strips": "text.strip",
    "tokenizer_composes": "text.nfc",
    "text_ends_at_a_zero_byte": "text.zero_byte",
    "tokenizer_cuts_early": "text.limit",
    "pair_encoded_in_reverse": "pair.reversed",
    "pair_encoded_as_one_text": "pair.joined",
    "chat_with_two_start_tokens": "chat.two_starts",
    "system_message_lost": "chat.system_lost",
    "messages_stripped": "text.strip",
    "decoded_text_cleaned_up": "decoded.cleaned",
    "decoded_text_stripped": "decoded.stripped",
    "sorting_not_undone": "batch.order",
    "padding_of_texts_pooled": "pooling.padding",
    "embeds_by_the_first_token": "pooling.other",
    "embedding_not_normalised": "answer.not_normalised",
    "fixed_padding_pooled": "pooling.padding",
    "special_tokens_left_out": "text.no_special_tokens",
    "texts_cut_early": "text.limit",
    "texts_lower_cased": "text.lowercase",
    "prompt_added": "text.prompt",
    "prompt_lost": "text.prompt_lost",
    "chat_template_added": "text.chat",
    "chat_template_lost": "text.chat_lost",
    "pair_scored_in_reverse": "pair.reversed",
    "pair_scored_without_segments": "segments.lost",
    "sigmoid_added": "answer.activation",
    "sigmoid_lost": "answer.no_activation",
    "one_merge_lost": None,
}
SLOWER_CAUSES = {
    "texts_cut_on_the_left": "text.limit",
    "texts_cut_early_in_bfloat16": "text.limit",
    "texts_cut_late_in_int8": "text.limit",
    "sorting_not_undone_in_int8": "batch.order",
    "embeds_by_the_first_token_in_int8": "pooling.other",
    "special_tokens_left_out_in_int8": "text.no_special_tokens",
    "pair_scored_without_segments_in_bfloat16": "segments.lost",
    "pooled_by_the_first_token": "pooling.other",
    "pooled_and_not_normalised": "answer.not_normalised",
    "answers_cached_by_their_start": None,
}


def result_of(name, claim=None):
    specimen = SPECIMENS[name]
    return SubjectRun(specimen.build(), QUICK).result(CLAIMS[claim or specimen.breaks])


@pytest.mark.parametrize(
    ("name", "cause"),
    [*CAUSES.items(), *(pytest.param(*x, marks=pytest.mark.slow) for x in SLOWER_CAUSES.items())],
)
def test_the_cause_is_named(name, cause):
    result = result_of(name)
    assert (result.verdict, result.causes) == ("fail", (cause,) if cause else ())


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("zero_width_space_dropped", r"'\u200b'"),
        ("text_ends_at_a_zero_byte", r"'\x00'"),
        ("tokenizer_composes", r"'a\u0301'"),
        ("nan_for_the_empty_text", "''"),
    ],
)
def test_a_failure_shrinks_to_the_fewest_characters_and_shows_them(name, shown):
    assert result_of(name).evidence[0].text.split() == ["text", shown]


@pytest.mark.parametrize(
    ("ours", "unknown", "is_alike"),
    [
        ([1, 7, 8, 2, 3], 0, True),
        ([1, 2, 3], 0, True),
        ([1, 7, 8, 2, 3], None, False),
        ([1, 7, 3], 0, False),
        ([9, 0, 2, 3], 0, False),
        ([11, 0, 2, 3], 0, False),
        ([1, 0, 2, 3, 4], 0, False),
    ],
)
def test_any_ids_may_stand_for_the_unknown_token_and_for_no_other(ours, unknown, is_alike):
    assert tokenizer.match(ours, [1, 0, 2, 3], unknown) == is_alike


def test_the_unknown_token_is_found_by_asking():
    assert result_of("differs_inside_the_unknown", "tokenizer.ids").verdict == "pass"
    assert result_of("differs_beside_the_unknown").verdict == "fail"


def test_leaving_special_tokens_out_of_the_text_is_a_variant():
    assert result_of("decode_skips_special_tokens", "tokenizer.decoded").variant == "special_tokens"


def test_the_unknown_token_may_be_left_out_of_the_text_if_its_id_is_zero():
    def ascii_only(unknown_text):
        return Tokenizer(
            lambda text: [ord(c) + 1 if c.isascii() else 0 for c in text],
            lambda ids: "".join(chr(n - 1) if n else unknown_text for n in ids),
        )

    subject = replace(ascii_only(""), against=ascii_only("?"))
    assert SubjectRun(subject, QUICK).result(tokenizer.decoded).verdict.held


def test_an_original_that_refuses_every_case_gives_no_pass():
    def encode(text, pair=None):
        assert pair is None
        return byte_pairs().encode(text)

    original = Tokenizer(encode, decode=lambda ids: 1 / 0, chat=lambda messages: 1 / 0)
    run = SubjectRun(tokenizers.alone(against=original), QUICK)
    for claim in tokenizer.pairs, tokenizer.decoded, tokenizer.chats:
        assert run.result(claim).message.startswith("The original can't be compared")
        assert run.result(claim).verdict == "error"


def test_opening_no_reply_is_a_variant_where_the_original_can_do_so():
    def unopened(messages):
        return byte_pairs().plain(byte_pairs().template(messages).rpartition("<|turn|>")[0])

    subject = tokenizers.port(chat=unopened)
    assert SubjectRun(subject, QUICK).result(tokenizer.chats).verdict == "fail"
    original = tokenizers.alone(readings={"unopened": tokenizers.alone(chat=unopened)})
    result = SubjectRun(replace(subject, against=original), QUICK).result(tokenizer.chats)
    assert result.variant == "no_reply_opened"


def test_only_a_special_token_may_be_refused_and_a_pass_says_so():
    result = result_of("refuses_written_out_special_tokens", "tokenizer.ids")
    assert (result.verdict, bool(result.coverage)) == ("pass", True)
    only_ascii = tokenizers.reading(lambda text: text.encode("ascii").decode())
    assert SubjectRun(only_ascii, QUICK).result(tokenizer.no_trace).verdict == "error"


def test_rounding_as_large_as_the_answers_differences_gives_no_pass():
    run = SubjectRun(text_models.alone(precision="int8"), QUICK)
    assert run.result(CLAIMS["text.alone"]).verdict == "inconclusive"


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.text())
def test_byte_pairs_give_any_text_back(text):
    start, *ids, end = byte_pairs().encode(text)
    assert (start, end) == (START, END)
    assert byte_pairs().decode(ids) == "".join(byte_pairs().pieces(ids)) == text


def test_the_longer_text_of_a_pair_is_cut_first():
    ids, segments = replace(byte_pairs(), limit=8).with_segments("12", "345678")
    assert byte_pairs().decode(ids) == "<s>12</s>345</s>"
    assert segments == [0] * 4 + [1] * 4
