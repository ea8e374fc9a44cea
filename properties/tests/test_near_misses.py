"""Honest models that come close to a planted fault, and must pass the claim that it trips."""

import numpy as np
import pytest

from redkey_impl.models import T5, Bert, Gpt
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference.rounding import EMULATIONS
from redkey_properties.selftest.catalogue.models.designs import RotaryGpt
from redkey_properties.selftest.catalogue.models.kit import (
    Masked,
    fresh,
    scaled,
    tiny,
    to_subject,
    with_forward,
)

pytestmark = pytest.mark.slow


def verdicts(subject, *claims):
    return {result.verdict for result in SubjectRun(subject, Options(claims=claims)).run()}


def test_a_memo_whose_key_is_the_whole_source():
    model, memo = tiny(T5), {}

    def step(source, ids, state, source_keep):
        key = str((source.tolist(), source_keep.tolist()))
        read = memo.setdefault(key, model.read(source, source_keep))
        return model.step(source, ids, state or read, source_keep)

    assert verdicts(to_subject(model, step=step), "cache.fresh") == {"pass"}


@pytest.mark.parametrize("counts_padding", [False, True])
def test_a_prefix_after_left_padding(counts_padding):
    model = tiny(Gpt)

    def forward(ids, keep, prefix):
        slots = np.indices(ids.shape)[1] if counts_padding else keep.cumsum(axis=1) - 1
        visible = np.tri(ids.shape[1], dtype=bool) | (slots < prefix)[:, None]
        return model.forward(ids, keep, visible=visible & keep[:, None])

    subject = with_forward(model, forward, padding="both")
    assert verdicts(subject, "causal.prefix", "padding") == {"pass"}


@pytest.mark.parametrize(("window", "layers"), [(3, 4), (8, 3)])
def test_a_window_with_layers_that_do_not_attend(window, layers):
    mask = Masked(lambda query, key: (key <= query) & (query - key < window))
    subject = to_subject(tiny(Gpt, mask, layers=2), window=window, layers=layers, padding="left")
    assert verdicts(subject, "causal.reads_past", "causal.window") == {"pass"}


def test_an_end_token_in_the_prompt_that_ends_nothing():
    subject = to_subject(tiny(Gpt, tied=False, vocab_size=24, pad_id=0))
    assert verdicts(subject, "generation.stops") == {"pass"}


def test_slots_past_256_that_stay_apart():
    assert verdicts(to_subject(tiny(Gpt, max_length=300)), "causal.no_future") == {"pass"}
    assert verdicts(to_subject(tiny(Bert, max_length=300)), "positions.order") == {"pass"}


@pytest.mark.parametrize(("ahead", "verdict"), [(8, "pass"), (7, "fail")])
def test_a_two_way_window_is_held_to_its_reach_on_each_side(ahead, verdict):
    mask = Masked(lambda query, key: (query - key < 8) & (key - query < ahead))
    subject = to_subject(tiny(Bert, mask, layers=2), window=8)
    assert verdicts(subject, "bidirectional.both_sides") == {verdict}


def test_a_declared_reach_of_two_does_not_excuse_an_encoder_without_positions():
    blind = scaled(tiny(Bert), "*.positions", 0)
    assert verdicts(to_subject(blind, window=2, layers=None), "positions.order") == {"fail"}


def test_a_window_of_one_earns_no_pass_for_reading():
    model = tiny(Gpt, Masked(lambda query, key: key == query))
    assert verdicts(to_subject(model, window=1), "causal.reads_past") == {"inconclusive"}


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_position_fault_below_rounding_does_not_pass(precision):
    class Restarting(RotaryGpt):
        def positions(self, ids, keep, slots):
            return slots[None] - slots[0]

    model = fresh(tiny(Restarting, EMULATIONS[precision](), max_length=16))
    subject = with_forward(
        model,
        lambda ids, positions=None: model.forward(ids, positions=positions),
        step=lambda ids, state: model.step(ids, state),
        precision=precision,
    )
    assert verdicts(subject, "cache.steps") <= {"fail", "inconclusive"}
