"""A known failure of a data subject raises no second alarm, and hides no second fault."""

from functools import partial

import numpy as np
import pytest

from redkey_impl.objectives import masking, spans
from redkey_impl.objectives.cross_entropy import cross_entropy, token_losses
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference import objectives as toy
from redkey_properties.reference.batches import texts
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.subjects.batches import Batches
from redkey_spec.claims import CLAIMS

SPECIMENS = {specimen.name: specimen for specimen in specimens()}
TOPICS = "mlm", "nsp", "clm", "span", "denoise", "loss", "gradients"
BYPASSED = {below for claim in CLAIMS.values() if claim.topic in TOPICS for below in claim.despite}
WRONG_SPLIT = {"split": (0.8, 0.02, 0.18), "vocab_size": toy.VOCAB_SIZE, "mask_id": toy.MASK}


def broken(subject, known):
    results = SubjectRun(subject, Options(profile="quick"), known={known}).run()
    return {result.claim for result in results if result.verdict.broken}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, s in SPECIMENS.items() if s.breaks in BYPASSED])
def test_a_known_fault_raises_no_second_alarm(name):
    specimen = SPECIMENS[name]
    assert broken(specimen.build(), specimen.breaks) <= {specimen.breaks}


def reseeded(ids, **options):
    return masking.mask_tokens(ids, toy.ordinary(ids), np.random.default_rng(0), **options)


def test_a_masker_that_is_seeded_on_each_call_has_the_right_split():
    right = partial(reseeded, **WRONG_SPLIT | {"split": (0.8, 0.1, 0.1)})
    assert broken(toy.masker(right), "mlm.independent") == {"mlm.independent"}


def selecting_specials():
    return toy.masker(
        lambda ids: masking.mask_tokens(ids, ids >= 0, toy.generator(), **WRONG_SPLIT)
    )


def reseeded_pipeline():
    return Batches(
        reseeded(np.stack([row[:8] for row in rows]).repeat(16, axis=1), **WRONG_SPLIT)
        for rows in texts(8)
    )


def dense_spans_without_eos():
    return toy.corrupter(lambda ids: [row[:-1] for row in toy.corrupt(ids, density=0.3)])


def long_spans_counting_up():
    def corrupt(ids):
        removed = spans.random_spans(len(ids), toy.generator(), mean_span=6)
        return spans.paper_layout(ids, removed, toy.SENTINELS[::-1], toy.EOS)

    return toy.corrupter(corrupt)


def truncated_with_padding_scored():
    def collate(rows):
        inputs, labels = toy.collate(rows)
        return inputs[:, :512], labels.clip(toy.PAD)[:, :512]

    return toy.batcher(collate)


def flipped_and_mostly_negative():
    return toy.pair_sampler(SPECIMENS["two_thirds_negatives"].build().sample, is_next=1)


def bits(logits, labels):
    return cross_entropy(logits, labels) / np.log(2)


def bits_over_all_positions():
    return toy.loss(lambda logits, labels: token_losses(logits, labels).mean() / np.log(2))


def overflowing_bits():
    return toy.loss(lambda logits, labels: bits(np.log(np.exp(logits)), labels))


def bits_ignoring_total():
    return toy.loss(lambda logits, labels, total=None: bits(logits, labels))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "known", "second"),
    [
        (selecting_specials, "mlm.specials", "mlm.split"),
        (lambda: toy.masker(partial(reseeded, **WRONG_SPLIT)), "mlm.independent", "mlm.split"),
        (reseeded_pipeline, "mlm.independent", "mlm.split"),
        (dense_spans_without_eos, "span.eos", "span.density"),
        (long_spans_counting_up, "span.sentinels", "span.length"),
        (truncated_with_padding_scored, "clm.inputs", "clm.padding"),
        (flipped_and_mostly_negative, "nsp.positives", "nsp.balance"),
        (
            lambda: toy.denoiser(partial(toy.denoise, density=0.1, mean_span=1)),
            "denoise.density",
            "denoise.infilling",
        ),
        (bits_over_all_positions, "loss.denominator", "loss.cross_entropy"),
        (overflowing_bits, "loss.cross_entropy", "loss.stable"),
        (bits_ignoring_total, "loss.cross_entropy", "loss.micro_batches"),
    ],
)
def test_a_second_fault_is_caught(build, known, second):
    assert broken(build(), known) == {known, second}
