"""The reference objectives against the spec's contracts and the released code's figures."""

import numpy as np
import pytest

from redkey_impl.objectives import denoising, masking, pairs, spans
from redkey_impl.objectives.cross_entropy import cross_entropy, token_losses
from redkey_impl.objectives.next_token import decoder_input, next_token_batch
from redkey_spec import contracts
from redkey_spec.claims import mlm
from redkey_spec.facts import UNSCORED

WORDS = ["BOS", "EOS", "[MASK]", "<S0>", "<S1>", "red", "key", "."]
BOS, EOS, MASK, *SENTINELS = range(5)
TEXT = np.array([WORDS.index(word) for word in contracts.SENTENCE])
RED_KEY = np.array([True, True, False])


def words(ids):
    return tuple(None if token == UNSCORED else WORDS[token] for token in ids)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_masking_gives_the_masked_contract(rng):
    first = np.array([[True, False, False]])
    inputs, labels = masking.hide(
        TEXT[None], first, rng, vocab_size=8, mask_id=MASK, split=(1, 0, 0)
    )
    assert words(inputs[0]) == contracts.MASKED.inputs == ("[MASK]", "key", ".")
    assert words(labels[0]) == contracts.MASKED.targets == ("red", None, None)


def test_batching_gives_the_next_token_contract():
    inputs, labels = next_token_batch([np.r_[BOS, TEXT, EOS]], pad_id=EOS)
    assert words(inputs[0]) == contracts.NEXT_TOKEN.inputs == ("BOS", "red", "key", ".")
    assert words(labels[0]) == contracts.NEXT_TOKEN.targets == ("red", "key", ".", "EOS")


def test_corruption_gives_the_span_contract():
    contract = contracts.SPAN_REMOVED
    source, target = spans.paper_layout(TEXT, RED_KEY, SENTINELS, EOS)
    assert words(source[:-1]) == contract.source == ("<S0>", ".")
    assert words(target) == contract.targets == ("<S0>", "red", "key", "<S1>", "EOS")
    assert words(decoder_input(target, start_id=BOS, pad_id=BOS)) == contract.inputs


def test_the_contracts_differ_in_evidence_and_in_targets():
    three = contracts.MASKED, contracts.NEXT_TOKEN, contracts.SPAN_REMOVED
    assert [len(contract.scored) for contract in three] == [1, 4, 5]
    assert [contract.evidence("red") for contract in three] == [
        ((), ("[MASK]", "key", ".")),
        ((), ("BOS",)),
        (("<S0>", "."), ("BOS", "<S0>")),
    ]
    assert contracts.NEXT_TOKEN.evidence("EOS") == ((), ("BOS", "red", "key", "."))
    assert contracts.SPAN_REMOVED.evidence("key") == (("<S0>", "."), ("BOS", "<S0>", "red"))


def test_the_released_code_departs_from_the_span_contract(rng):
    _, target = spans.released_layout(TEXT, RED_KEY, SENTINELS, EOS)
    assert words(target) == ("red", "key", "<S0>", "EOS")
    source, target = spans.released_layout(TEXT, spans.random_spans(3, rng), SENTINELS, EOS)
    assert words(source) == ("red", "key", "<S0>", "EOS")
    assert words(target) == ("<S0>", ".", "EOS")


def test_568_tokens_give_the_released_lengths(rng):
    removed = spans.random_spans(568, rng)
    source, target = spans.released_layout(np.arange(568), removed, range(999, 899, -1), 600)
    assert (len(source), len(target), removed.sum()) == (512, 114, 85)


def test_too_few_sentinels_are_refused():
    with pytest.raises(ValueError, match="2 sentinels are needed, but there are 1"):
        spans.paper_layout(TEXT, RED_KEY, SENTINELS[:1], EOS)


def test_the_worked_example():
    inputs, labels = mlm.mask_sentence()
    assert labels == {9: "sequence", 11: "token", 17: "encoder", 22: "generated"}
    original = mlm.SENTENCE.split()
    changed = {place: word for place, word in enumerate(inputs) if word != original[place]}
    assert changed == {9: "[MASK]", 11: "[MASK]", 17: "transformer", 22: "[MASK]"}
    assert len(labels) == masking.bert_count(np.array(len(inputs))) == 4


def test_berts_count_has_a_floor_a_cap_and_even_ties():
    lengths = np.array([3, 24, 30, 31, 512])
    assert masking.bert_count(lengths, cap=20).tolist() == [1, 4, 4, 5, 20]


@pytest.mark.parametrize(("sentences", "share"), [(1, 1.0), (2, 0.669), (5, 0.594), (20, 0.563)])
def test_short_documents_skew_the_pairs_as_in_the_released_code(rng, sentences, share):
    documents = [[[7] * 20] * sentences] * 3000
    made = pairs.sentence_pairs(documents, rng, cls_id=1, sep_id=2, max_length=128)
    assert np.mean([label for *_, label in made]) == pytest.approx(share, abs=0.025)


def test_infilling_removes_its_budget(rng):
    source = denoising.infill(np.arange(1, 101), rng, mask_id=0)
    assert np.count_nonzero(source) == 70


def test_cross_entropy_by_hand():
    logits = np.log([[[0.5, 0.5], [0.25, 0.75]], [[0.125, 0.875], [0.9, 0.1]]]) + 1000
    labels = np.array([[1, 0], [0, UNSCORED]])
    bit = np.log(2)
    assert token_losses(logits, labels) / bit == pytest.approx(np.array([[1, 2], [3, 0]]))
    for options, bits in [
        ({}, 2),
        ({"reduction": "sum"}, 6),
        ({"reduction": "row_mean"}, 2.25),
        ({"total": 12}, 0.5),
        ({"shift": True}, 1),
    ]:
        assert cross_entropy(logits, labels, **options) == pytest.approx(bits * bit)
