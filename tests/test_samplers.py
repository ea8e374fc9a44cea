"""Samplers: the rules, the reference, what a failure says, and other people's samplers."""

import json
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import redkey
from redkey import cli
from redkey_impl import checkpoints
from redkey_impl.models import tiny_model
from redkey_impl.sampling import sample
from redkey_properties.reference.samplers import sampler
from redkey_properties.selftest.catalogue import specimens
from redkey_spec.claims import sampling

SPECIMENS = {specimen.name: specimen for specimen in specimens()}
ALL = {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "min_p": 0.05}
CHANCES = np.array([0.15, 0.5, 0.1, 0.25])


def results(subject, **options):
    return {r.claim.split(".")[1]: r for r in redkey.check(subject, **options).results}


def verdicts(subject, **options):
    return {name: result.verdict for name, result in results(subject, **options).items()}


@cache
def failure(name):
    specimen = SPECIMENS[name]
    [result] = redkey.check(specimen.build(), claims=[specimen.breaks]).results
    assert result.verdict == "fail"
    return result


def drawing(**settings):
    return partial(sample, rng=np.random.default_rng(0), **settings)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [15, 50, 10, 25]),
        ({"temperature": 0.5}, [225, 2500, 100, 625]),
        ({"temperature": 0, "top_p": 0.9}, [0, 1, 0, 0]),
        ({"top_k": 1}, [0, 1, 0, 0]),
        ({"top_k": 3}, [15, 50, 0, 25]),
        ({"top_p": 0.8}, [15, 50, 0, 25]),  # 0.75 is short of it, so the third token crosses
        ({"top_k": 3, "top_p": 0.8}, [0, 50, 0, 25]),  # but 0.75 of 0.9 is not
        ({"min_p": 0.25}, [15, 50, 0, 25]),
        ({"temperature": 0.5, "min_p": 0.2}, [0, 2500, 0, 625]),
    ],
)
def test_the_rule_and_the_reference_give_the_chances_worked_out_by_hand(settings, weights):
    due = np.divide(weights, sum(weights))
    steps = sampling.declared_steps(redkey.Sampler(drawing(), **settings))
    assert sampling.chances(np.log(CHANCES), steps) == pytest.approx(due)
    ids = drawing(**settings)(np.tile(np.log(CHANCES), (10_000, 1)))
    assert np.bincount(ids, minlength=4) / 10_000 == pytest.approx(due, abs=0.02)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"temperature": -1}, "temperature must be 0, for greedy, or from"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_k": 0}, "top_k must be a whole number .* leave it out"),
        ({"top_k": 2.5}, "top_k must be a whole number"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"top_p": 90}, "top_p must be above 0 and at most 1"),
        ({"min_p": "0.1"}, "min_p must be from 0 to 1"),
        ({"vocab_size": 1}, "vocab_size must be a whole number of at least 2"),
        ({"vocab_size": 2**21}, "the limit is 1,048,576"),
        ({"special_ids": [0]}, "special_ids needs vocab_size"),
        ({"vocab_size": 9, "special_ids": [9]}, "ids run from 0 to 8"),
        ({"topk": 5}, "Did you mean top_k"),
    ],
)
def test_a_wrong_setting_is_refused(keywords, words):
    with pytest.raises(redkey.UsageError, match=words):
        redkey.Sampler(drawing(), **keywords)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda logits: logits.argmax(-1)[:, None], "the shape [1], not [1, 1]"),
        (lambda logits: logits.max(-1), "whole numbers [B], not float32"),
        (lambda logits: None, "whole numbers [B], not None"),
        (lambda logits: logits.argmax(-1) + 99, "An id must be from 0 to 15"),
        (lambda logits: (logits + np.zeros(7)).argmax(-1), "declare vocab_size"),
    ],
)
def test_a_malformed_answer_is_described(function, words):
    found = results(redkey.Sampler(function, top_k=1), claims=["sampling.output"])["output"]
    assert found.verdict.broken
    assert words in " ".join([found.message, *found.notes])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cause", "value"),
    [
        ("top_k_keeps_one_more", "top_k_off_by_one", "51"),
        ("top_k_keeps_one_fewer", "top_k_off_by_one", "11"),
        ("top_p_drops_the_crossing_token", "crossing_dropped", ""),
        ("top_p_keeps_one_more", "top_p_one_more", ""),
        ("top_p_not_renormalised_after_top_k", "top_p_before_top_k", ""),
        ("draw_not_renormalised", "not_renormalised", "last"),
        ("top_k_of_64_for_50", "other_top_k", " 6"),
        ("top_p_of_95_for_90", "other_top_p", "0.9"),
        ("sampler_with_softmax_twice", "softmax_twice", ""),
        ("default_top_k_left_on", "default_top_k", "50"),
        ("min_p_is_absolute", "absolute_min_p", ""),
        ("sampler_that_is_greedy", "greedy", ""),
        ("sampler_returns_the_sorted_place", "sorted_place", ""),
        ("temperature_multiplies", "temperature_multiplies", ""),
        ("temperature_5_percent_low", "other_temperature", "0.9"),
        ("temperature_last_and_5_percent_high", "other_temperature", "0.7"),
        ("temperature_last_and_top_k_ignored", "ignored", "top_k, top_p, min_p, temperature"),
        ("sampler_seeded_on_each_call", "reseeded", ""),
        ("sampler_rows_share_their_noise", "shared_noise", ""),
        ("sampler_noise_repeats_every_32_rows", "noise_repeats", "32 rows"),
    ],
)
def test_a_usual_cause_is_named(name, cause, value):
    assert failure(name).causes == (f"sampling.{cause}",)
    assert value in " ".join(failure(name).notes)


@pytest.mark.parametrize(
    "name",
    [
        "gumbel_noise_subtracted",  # like another temperature
        "gumbel_noise_repeats_every_512_ids",  # like a default top_k
        "uniform_draw_of_8_bits",  # like no renormalising
    ],
)
def test_what_only_resembles_a_cause_is_not_called_one(name):
    assert failure(name).causes == ()


@pytest.mark.parametrize(
    ("name", "rank", "is_drawn"),
    [("top_k_keeps_one_more", 51, True), ("top_k_keeps_one_fewer", 12, False)],
)
def test_a_failure_shows_the_token_at_fault(name, rank, is_drawn):
    [shown] = failure(name).evidence
    [column] = shown.marked
    assert (shown.rows["rank"][column], shown.rows["draws"][column] > 0) == (rank, is_drawn)


@pytest.mark.slow
def test_a_generate_that_samples_is_told_so_and_no_other_is():
    assert failure("sampling_left_on").causes == ("generation.samples",)
    assert "generation.samples" not in failure("repetition_penalty_left_on").causes


def test_another_order_is_a_variant_that_names_the_order():
    found = results(SPECIMENS["sampler_with_temperature_last"].build(), profile="quick")
    for name in "allowed", "reachable", "frequencies":
        assert (found[name].verdict, found[name].variant) == ("variant", "other_order")
        assert "top_k, top_p, min_p, temperature" in found[name].message


def test_a_sampler_with_fixed_and_shared_noise_fails():
    def fixed(logits):
        return (logits + np.random.default_rng(0).gumbel(size=logits.shape[1])).argmax(-1)

    assert not redkey.check(redkey.Sampler(fixed), profile="quick").ok


def test_one_stray_draw_is_put_down_to_rounding_and_said_but_one_in_500_is_not():
    def straying(is_stray):
        sent = 0

        def function(logits):
            nonlocal sent
            sent += len(logits)
            strays = is_stray(np.arange(sent - len(logits), sent))
            return np.where(strays, logits.argmin(-1), logits.argmax(-1))

        return results(redkey.Sampler(function, top_k=1), claims=["sampling.allowed"])["allowed"]

    once = straying(lambda draws: draws == 1000)
    assert (once.verdict, "1 of them strayed" in once.message) == ("pass", True)
    assert straying(lambda draws: draws % 500 == 0).verdict == "fail"


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-3, "top_p": 0.99},
        {"temperature": 50, "top_k": 3, "min_p": 0.5},
        {"top_p": 0.1},
        {"top_k": 50, "top_p": 0.9, "vocab_size": 5},
        {"vocab_size": 2},
    ],
    ids=str,
)
def test_the_reference_passes_at_unusual_settings(settings):
    assert set(verdicts(sampler(**settings)).values()) == {"pass"}


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.95, 1.05])
@pytest.mark.parametrize(
    "filters", [{"top_k": 2}, {"top_k": 50}, {"top_p": 0.5}, {"min_p": 0.2}], ids=str
)
def test_a_temperature_5_percent_off_is_caught(filters, factor):
    subject = redkey.Sampler(drawing(temperature=factor, **filters), **filters)
    assert "fail" in verdicts(subject).values()


@pytest.mark.slow
@pytest.mark.parametrize(("kept", "claim"), [(51, "allowed"), (49, "reachable")])
def test_a_large_vocabulary_gets_few_rows_and_still_shows_top_k_off_by_one(kept, claim):
    rows = []

    def off_by_one(logits):
        rows.append(len(logits))
        # Leaving out the lowest logits first is far quicker than sorting them.
        rest = [np.flatnonzero(row > row.min() + 30) for row in logits]
        rest = [ids if len(ids) else np.arange(logits.shape[1]) for ids in rest]
        return [ids[draw(row[None, ids])[0]] for ids, row in zip(rest, logits, strict=True)]

    draw = drawing(top_k=kept)
    subject = redkey.Sampler(off_by_one, top_k=50, vocab_size=150_000)
    found = results(subject, claims=[f"sampling.{claim}"])[claim]
    assert found.causes == ("sampling.top_k_off_by_one",)
    assert str(kept) in found.notes[0]
    assert sum(rows) < 5_000


@pytest.mark.slow
def test_samplers_through_a_program():
    names = "sampler_by_gumbel_noise", "top_k_keeps_one_more"
    program = [sys.executable, Path(__file__).parent / "reference_program.py", *names]
    found = redkey.check(redkey.from_process(program), profile="quick").results
    assert {r.verdict for r in found if r.subject == names[0]} == {"pass"}
    assert [r.claim for r in found if r.verdict.broken] == ["sampling.allowed"]


@pytest.mark.peer
@pytest.mark.parametrize(
    "settings", [*({keyword: value} for keyword, value in ALL.items()), ALL], ids=str
)
def test_the_logits_processors_of_transformers_pass(settings):
    transformers = pytest.importorskip("transformers")
    kinds = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    warpers = transformers.LogitsProcessorList(
        getattr(transformers, f"{kinds[keyword]}LogitsWarper")(value)
        for keyword, value in settings.items()
    )
    subject = redkey.Sampler(
        lambda logits: warpers(None, logits).softmax(-1).multinomial(1)[:, 0],
        arrays="torch",
        **settings,
    )
    assert set(verdicts(subject).values()) == {"pass"}


@pytest.mark.peer
def test_a_torch_sampler_is_told_to_declare_its_arrays():
    pytest.importorskip("torch")
    subject = redkey.Sampler(lambda logits: logits.softmax(-1).multinomial(1)[:, 0])
    found = results(subject, claims=["sampling.output"])["output"]
    assert (found.is_slip, found.evidence[0].text) == (True, 'arrays="torch"')


@pytest.fixture
def run(tmp_path):
    pytest.importorskip("tokenizers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(91))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))

    def invoke(family, *options):
        checkpoints.save(tiny_model(family), tmp_path)
        arguments = ["run", str(tmp_path), "w1 w2", "--as-json", *map(str, options)]
        return json.loads(CliRunner().invoke(cli.build(), arguments, catch_exceptions=False).output)

    return invoke


@pytest.mark.peer
@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_run_samples_when_asked_and_repeats_for_a_seed(run, family):
    greedy, sampled = run(family), run(family, "--temperature", 5)
    assert greedy != sampled == run(family, "--temperature", 5, "--seed", 0)
    assert sampled != run(family, "--temperature", 5, "--seed", 1)
    for narrowest in ("--top-k", 1), ("--top-p", 1e-6), ("--min-p", 1):
        assert run(family, "--temperature", 5, *narrowest) == greedy


@pytest.mark.peer
def test_run_refuses_sampling_that_makes_no_sense(run):
    with pytest.raises(redkey.UsageError, match="top_p must be above 0 and at most 1"):
        run("gpt2", "--top-p", 2)
    with pytest.raises(redkey.UsageError, match="The task embed writes no text"):
        run("gpt2", "--task", "embed", "--top-k", 5)
