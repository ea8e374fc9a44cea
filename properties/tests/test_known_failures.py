"""A known failure excuses itself, and hides nothing that can still be decided."""

from dataclasses import replace

import numpy as np
import pytest

from redkey_impl.models import Gpt
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.selftest.catalogue.models.kit import LONG, Masked, tiny, to_subject
from redkey_properties.subjects.models import Decoder

pytestmark = pytest.mark.slow

SPECIMENS = {specimen.name: specimen for specimen in specimens()}
TABLE = np.random.default_rng(0).normal(size=(50, 50))


def verdicts(subject, known, *claims):
    results = SubjectRun(subject, Options(claims=claims), known=known).run()
    return {result.claim: result.verdict for result in results if result.verdict != "skipped"}


def by_length(ids, length):
    """As with LongRoPE, distances count otherwise once a text outgrows 12 tokens."""
    distance = np.subtract.outer(*[np.arange(ids.shape[1])] * 2)
    weights = (distance >= 0) * (0.95 if length > 12 else 0.8) ** abs(distance)
    return np.tanh(weights @ TABLE[ids] / 3)


def scaling_decoder(keeps_the_prompts_setting):
    def step(ids, state):
        before, prompt = state or (ids[:, :0], ids.shape[1])
        text = np.hstack([before, ids])
        outputs = by_length(text, prompt if keeps_the_prompts_setting else text.shape[1])
        return outputs[:, -ids.shape[1] :], (text, prompt)

    def generate(ids, count):
        outputs, state = step(ids, None)
        for _ in range(count):
            outputs, state = step(outputs[:, -1:].argmax(axis=2), state)
        return state[0][:, -count:]

    def forward(ids):
        return by_length(ids, ids.shape[1])

    return Decoder(forward, step=step, generate=generate, vocab_size=50, max_length=32)


def test_where_outputs_depend_on_the_length_a_step_is_held_against_the_text_so_far():
    known = {"causal.no_length"}
    assert set(verdicts(scaling_decoder(False), known, "cache", "generation").values()) == {"pass"}
    assert verdicts(scaling_decoder(True), known, "cache")["cache.steps"] == "fail"


class CountsPadding(Gpt):
    def positions(self, ids, keep, slots):
        return slots[None]


def forgetful(model):
    return lambda ids, state: model.step(ids, None)


def counting_padding():
    model = tiny(CountsPadding)
    return to_subject(
        model, forward=lambda ids, keep=None: model.forward(ids, keep), step=None
    ), model


def undeclared_window():
    mask = Masked(lambda query, key: (key <= query) & (query - key < 128))
    model = tiny(Gpt, mask, layers=1, max_length=LONG)
    return to_subject(model), model


def late_leak():
    model = tiny(Gpt, Masked(lambda query, key: (key <= query) | (query >= 32)))
    return to_subject(model), model


@pytest.mark.parametrize(
    ("build", "known"),
    [
        (counting_padding, "padding.alone"),
        (undeclared_window, "causal.reads_past"),
        (late_leak, "causal.no_future"),
    ],
)
def test_a_cache_is_still_judged(build, known):
    subject, model = build()
    sound = replace(subject, step=lambda ids, state: model.step(ids, state))
    assert verdicts(sound, {known}, known, "cache.steps") == {known: "fail", "cache.steps": "pass"}
    broken = replace(subject, step=forgetful(model))
    assert verdicts(broken, {known}, "cache.steps") == {"cache.steps": "fail"}


def test_a_pass_says_what_it_left_out():
    subject_run = SubjectRun(
        counting_padding()[0], Options(claims=("generation.batch",)), known={"padding.alone"}
    )
    assert "Inputs that may break padding.alone were left out" in subject_run.run()[0].message


@pytest.mark.parametrize("name", ["no_causal_mask", "attention_dropout_left_on"])
def test_a_failure_on_every_text_leaves_nothing_to_pass(name):
    specimen = SPECIMENS[name]
    found = verdicts(specimen.build(), {specimen.breaks}, "cache.steps")
    assert found == {"cache.steps": "inconclusive"}


def test_a_single_token_is_still_judged_where_any_two_leak():
    subject = SPECIMENS["no_causal_mask"].build()
    known = {"causal.no_future"}
    ones = replace(subject, step=lambda ids, state: (np.ones((*ids.shape, 96)), None))
    assert verdicts(ones, known, "cache.steps") == {"cache.steps": "fail"}
    sevens = replace(subject, generate=lambda ids, count: np.full((len(ids), count), 7))
    assert verdicts(sevens, known, "generation.greedy") == {"generation.greedy": "fail"}
    assert verdicts(subject, known, "generation.greedy") == {"generation.greedy": "inconclusive"}
