"""What a lossy copy loses, and `max_kl=` and `min_cosine=` as verdicts."""

import re

import numpy as np
import pytest

import redkey

RNG = np.random.default_rng(0)
TABLE, ERROR = RNG.normal(size=(2, 50, 50))


def model(error=0.0, width=50, **facts):
    table = (3 * TABLE + error * ERROR)[:, :width]
    return redkey.Decoder(lambda ids: table[ids], vocab_size=50, max_length=64, **facts)


def result_of(error, width=50, **facts):
    subject = model(error, width, precision="int8", **facts)
    return redkey.check(subject, against=model(0, width), claims="numerics.original").results[-1]


def divergence(error):
    p, q = (
        np.exp(x) / np.exp(x).sum(1, keepdims=True) for x in (3 * TABLE, 3 * TABLE + error * ERROR)
    )
    return (p * np.log(p / q)).sum(1).mean()


def test_the_divergence_is_given_unasked_and_its_interval_holds_the_true_one():
    low, high = re.search(r"nats \((\S+) to (\S+)\)", result_of(0.2).coverage).groups()
    assert float(low) <= divergence(0.2) <= float(high)


@pytest.mark.parametrize(("times", "verdict"), [(2, "pass"), (1, "inconclusive"), (0.5, "fail")])
def test_a_limit_on_the_divergence_is_a_verdict(times, verdict):
    assert result_of(0.2, max_kl=times * divergence(0.2)).verdict == verdict


@pytest.mark.parametrize(("least", "verdict"), [(0.99, "pass"), (0.9999, "fail")])
def test_so_is_a_limit_on_the_cosine(least, verdict):
    assert result_of(0.2, width=32, min_cosine=least).verdict == verdict


@pytest.mark.parametrize("limit", [{"max_kl": 0}, {"max_kl": "0.1"}, {"min_cosine": 1.5}])
def test_a_limit_that_means_nothing_is_refused(limit):
    with pytest.raises(redkey.UsageError, match=next(iter(limit))):
        model(**limit)


def test_the_limit_of_the_other_kind_of_output_is_refused():
    with pytest.raises(redkey.UsageError, match="max_kl"):
        result_of(0.2, min_cosine=0.9)


def test_the_end_of_a_long_row_is_held_to_the_limit_too():
    def decoder(late, **facts):
        def forward(ids):
            error = np.where(np.arange(ids.shape[1]) < 128, 0.2, late)[:, None]
            return 3 * TABLE[ids] + error * ERROR[ids]

        return redkey.Decoder(forward, vocab_size=50, max_length=256, **facts)

    original = redkey.Decoder(lambda ids: 3 * TABLE[ids], vocab_size=50, max_length=256)
    for late, ok in (0.2, True), (0.4, False):
        subject = decoder(late, max_kl=2 * divergence(0.2))
        assert redkey.check(subject, against=original, claims="numerics", profile="quick").ok == ok


@pytest.mark.parametrize(
    ("tokenize", "unit"),
    [(lambda text: [ord(c) % 50 for c in text], "of text"), (lambda text: [1, 3, 2], "random")],
)
def test_a_tokenizer_that_knows_no_word_is_not_used(tokenize, unit):
    assert unit in result_of(0.2, tokenize=tokenize).coverage


def test_a_tokenizer_that_raises_is_named():
    result = result_of(0.2, tokenize=lambda text: 1 / 0)
    assert result.verdict == "error"
    assert "tokenize(text) raised ZeroDivisionError" in result.message


def test_a_tokenizer_that_gives_no_ids_is_refused():
    with pytest.raises(redkey.UsageError, match="tokenize"):
        result_of(0.2, tokenize=lambda text: {"input_ids": [1, 2]})


@pytest.mark.parametrize(("error", "verdict"), [(0.001, "pass"), (0.15, "inconclusive")])
def test_a_black_box_passes_only_if_a_misplaced_token_would_stand_out(error, verdict):
    def decoder(error, **facts):
        def forward(ids):
            slots = np.arange(1, ids.shape[1] + 1)[:, None]
            past = (TABLE[ids] / slots).cumsum(axis=1)
            return 3 * TABLE[ids] + 0.2 * past + error * ERROR[ids]

        return redkey.Decoder(forward, vocab_size=50, max_length=32, **facts)

    subject = decoder(error, precision="int8")
    report = redkey.check(subject, against=decoder(0), claims="numerics.original", profile="quick")
    assert report.results[-1].verdict == verdict
