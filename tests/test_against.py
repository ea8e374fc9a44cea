"""Holding a model against its original: the verdicts, their words, and the three ways to ask."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

import redkey
from redkey_impl.models import tiny_model
from redkey_properties.reference.rounding import EMULATIONS
from redkey_properties.selftest.catalogue import originals
from redkey_properties.selftest.catalogue.originals import beside, configured

CLAIM = "numerics.original"


def result_of(subject, **keywords):
    report = redkey.check(subject, claims=CLAIM, **{"profile": "quick"} | keywords)
    return next(result for result in report.results if result.claim == CLAIM)


def words(result):
    return " ".join([result.message, *result.notes])


@pytest.fixture
def toy(toy_code):
    return toy_code["toy"]


@pytest.fixture
def decoder(toy_code):
    return toy_code["decoder"]


def test_a_pass_says_what_was_tried():
    result = result_of(originals.tuned_beside_plain())
    assert result.verdict == "pass"
    for part in ("Padded rows had up to", "In cached steps"):
        assert part in result.message


def test_a_failure_gives_the_smallest_input_and_where_it_starts():
    result = result_of(originals.originals_window_dropped())
    assert result.verdict == "fail"
    assert "Holds at length 140; fails at 141." in result.notes
    assert "the departure starts at position 140" in words(result)
    assert "precision=" not in words(result)


def test_a_cause_is_named_if_the_original_is_the_reference():
    result = result_of(originals.rotary_base_not_the_originals())
    assert "The rotary base is 10,000; the checkpoint asks for 500,000" in words(result)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda y: 22.63 * y, "22.63 times the original's"),
        (lambda y: y - np.logaddexp.reduce(y, axis=-1, keepdims=True), "log-probabilities"),
        (lambda y: y + 0.01 * y**2, "unexplained"),
    ],
)
def test_another_form_of_the_same_outputs_is_named(change, cause, toy, decoder):
    result = result_of(decoder(lambda ids: change(toy(ids))), against=decoder(toy))
    assert result.verdict == "fail"
    assert cause in words(result)


def test_a_cache_that_departs_is_told_from_a_forward_that_does():
    model = tiny_model("llama", layers=1)
    result = result_of(beside(model, model, step=configured(model, rotary_base=100.0).step))
    assert result.verdict == "fail"
    assert "in cached steps" in result.message


def test_a_departure_in_steps_starts_where_it_first_shows():
    original = tiny_model("mistral", layers=1, window=20)
    result = result_of(beside(original, original, step=configured(original, window=0).step))
    assert "the departure starts at position 20 " in words(result)
    assert "look at steps of several" in words(result_of(originals.chunk_at_one_position()))


def test_a_step_that_refuses_several_tokens_is_given_one():
    model = tiny_model("gpt2", layers=1)

    def step(ids, state):
        assert state is None or ids.shape[1] == 1
        return model.step(ids, state)

    result = result_of(beside(model, model, step=step))
    assert (result.verdict, "steps of one token only" in result.message) == ("pass", True)


def test_a_padding_fault_of_the_originals_own_is_not_the_models():
    model = tiny_model("gpt2", layers=1)
    subject = beside(model, model)
    careless = replace(subject.against, forward=lambda ids, keep=None: model.forward(ids))
    assert result_of(replace(subject, against=careless)).verdict == "pass"
    assert result_of(replace(careless, against=subject.against, step=None)).verdict == "fail"


def test_undeclared_rounding_fails_and_says_what_to_declare():
    original = tiny_model("gpt2", layers=1)
    rounded = replace(original, ops=EMULATIONS["int8"]())
    assert "declare `precision=`" in words(result_of(beside(rounded, original, opaque=True)))
    declared = beside(rounded, original, opaque=True, precision="int8", max_kl=0.01)
    assert result_of(declared).verdict == "pass"


def test_a_format_that_could_hide_anything_earns_no_pass():
    original = tiny_model("llama", layers=1, max_length=16)
    other = tiny_model("llama", seed=1, layers=1, max_length=16)
    subject = beside(other, original, precision="int2")
    assert result_of(subject).verdict != "pass"


def test_a_window_that_no_row_can_cross_earns_no_pass():
    original = tiny_model("mistral", layers=1, max_length=200_000, window=100_000)
    result = result_of(beside(configured(original, window=0), original))
    assert (result.verdict, "100,000" in result.coverage) == ("inconclusive", True)


def test_an_original_with_dropout_settles_nothing(toy, decoder):
    rng = np.random.default_rng(0)
    noisy = decoder(lambda ids: toy(ids) * (rng.random((*ids.shape, 8)) > 0.1))
    result = result_of(decoder(toy), against=noisy)
    assert result.verdict == "inconclusive"
    assert "dropout" in result.message


def test_an_original_that_raises_is_blamed(toy, decoder):
    result = result_of(decoder(toy), against=decoder(lambda ids: 1 / 0))
    assert result.verdict == "error"
    assert result.message.startswith("The original can't be compared")


def test_only_rows_that_both_take_are_tried(toy, decoder):
    def short(ids):
        assert ids.shape[1] <= 6
        assert (ids != 3).all()
        return toy(ids)

    result = result_of(decoder(toy), against=decoder(short, max_length=6, special_ids=[3]))
    assert result.verdict == "pass"


def test_outputs_of_another_width_fail_with_both_widths(toy, decoder):
    result = result_of(decoder(lambda ids: toy(ids)[..., :5]), against=decoder(toy))
    assert (result.verdict, "5 wide, and the original's 8" in result.message) == ("fail", True)


def test_an_original_that_can_not_be_compared_is_refused(toy, decoder):
    loss = redkey.Loss(lambda logits, labels: 0.0, shifts=False)
    for subject, original, message in [
        (decoder(toy), decoder(toy, vocab_size=19), "vocabulary of 20 tokens.* one of 19"),
        (decoder(toy), redkey.Encoder(toy, vocab_size=20, max_length=9), "of the kind Encoder"),
        (decoder(toy), [decoder(toy), decoder(toy)], "must be one model"),
        (decoder(toy), loss, "must be a model"),
        (loss, decoder(toy), "no model or tokenizer to hold"),
        (decoder(toy), "", "empty"),
    ]:
        with pytest.raises(redkey.UsageError, match=message):
            redkey.check(subject, against=original)


def test_a_run_without_an_original_says_so_last(toy, decoder):
    alone = str(redkey.check(decoder(toy), profile="quick"))
    assert re.search("were not compared with another model's.*`--against", alone.splitlines()[-1])
    compared = redkey.check(decoder(toy), profile="quick", against=decoder(toy))
    assert "not compared" not in " ".join(str(compared).split())


@pytest.mark.slow
def test_the_command_keeps_two_files_of_one_name_apart_and_repeats_a_failure(tmp_path, shell):
    for folder, factor in (("port", 1.01), ("original", 1)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "sizes.py").write_text(f"FACTOR = {factor}")
        (tmp_path / folder / "model.py").write_text(
            "import numpy as np, redkey\n"
            "def forward(ids):\n"
            "    import sizes\n"
            "    return sizes.FACTOR * np.eye(9)[ids].cumsum(axis=1)\n"
            "subject = redkey.Decoder(forward, vocab_size=9, max_length=8)\n"
        )
    options = "--against", "original/model.py", "--claim", CLAIM, "--profile", "quick"
    first = shell("redkey", "check", "port/model.py", *options)
    assert first.returncode == 1, first.stdout + first.stderr
    assert "1.01 times the original's" in first.stdout
    again = shell(*shlex.split(first.stdout.partition("Again: ")[2].splitlines()[0]))
    assert "1.01 times the original's" in again.stdout


@pytest.mark.slow
def test_pytest_takes_an_original_as_an_option_and_as_a_keyword(project, shell):
    project(
        f"""
        other = decoder(lambda ids: 2 * toy(ids), name="other")
        test_same = redkey.tests(decoder(toy), against=good, claims="{CLAIM}", profile="quick")
        """,
        name="test_model.py",
    )
    options = "--redkey-against", "test_model.py:good", "--redkey-claim", CLAIM
    done = shell("pytest", "-q", "test_model.py", "--redkey", "test_model.py:other", *options)
    assert "1 failed, 1 passed" in done.stdout, done.stdout


@pytest.mark.peer
def test_the_reference_is_held_against_transformers(tmp_path):
    pytest.importorskip("transformers")
    from redkey_impl import checkpoints

    model = tiny_model("qwen3", layers=1, rotary_base=500.0)
    original = f"hf:{checkpoints.save(model, tmp_path)}"
    assert result_of(f"ref:{tmp_path}", against=original).verdict == "pass"
    port = beside(configured(model, rotary_base=10_000.0), model)
    result = result_of(port, against=original)
    assert result.verdict == "fail"
    assert "rope_theta` were 10000" in words(result)


@pytest.mark.parametrize(
    ("epsilon", "ids", "causes"), [(1e-9, {}, ()), (0, {7: 8}, ("table.row",))]
)
def test_a_fault_that_is_faint_at_most_tokens_is_no_lost_row(epsilon, ids, causes):
    def encoder(epsilon=0, ids=()):
        table = np.random.default_rng(0).normal(size=(400, 16))
        table[7] *= 1e-3
        table[list(ids)] = table[list(dict(ids).values())]
        normed = table / np.sqrt(table.var(axis=1, keepdims=True) + epsilon)
        return redkey.Encoder(lambda ids: normed[ids], vocab_size=400, max_length=8)

    result = redkey.check(encoder(epsilon, ids), against=encoder(), claims="numerics").results[-1]
    assert (result.verdict, "the id 7" in result.message, result.causes) == ("fail", True, causes)
