"""Honest data subjects, losses and learners raise no alarm at the smallest sizes and odd rates."""

from functools import partial

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from redkey_impl.models import tiny_model
from redkey_impl.objectives import denoising, masking, pairs, spans
from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.objectives.next_token import next_token_batch, pad
from redkey_impl.training.gradients import traced_loss
from redkey_impl.training.traced_ops import TracedOps
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference import objectives as toy
from redkey_properties.reference.learners import ReferenceLearner
from redkey_properties.reference.models import as_subject
from redkey_properties.subjects.batches import Batches
from redkey_properties.subjects.data import REDUCTIONS
from redkey_spec.facts import UNSCORED

pytestmark = pytest.mark.slow

ORDINARY = st.sampled_from([2, 3, 5, 40])  # how many such ids there are
RATES = st.sampled_from([1, 0.9, 0.5, 0.15, 0.01])
SPLITS = st.sampled_from([(0.8, 0.1, 0.1), (1, 0, 0), (0, 1, 0), (0, 0, 1)])
SPANS = st.sampled_from([1, 3, 20])


def above(least):
    return st.sampled_from([least, least + 1, least + 2, least + 5, least + 20])


@st.composite
def maskers(draw):
    facts = {"vocab_size": 4 + draw(ORDINARY), "split": draw(SPLITS)}
    rate, cap = draw(RATES), draw(st.sampled_from([None, 1]))
    bare = draw(st.sampled_from([{}, dict.fromkeys(["cls_id", "sep_id", "pad_id"])]))

    def by_draws(ids):
        return toy.mask(ids, rate=rate, **facts)

    def by_count(ids):
        rng, text = toy.generator(), toy.ordinary(ids)
        selected = masking.select_count(text, masking.bert_count(text.sum(axis=1), rate, cap), rng)
        return masking.hide(ids, selected, rng, mask_id=toy.MASK, **facts)

    def by_words(ids, words):
        selected = masking.select_words(words, toy.generator(), rate)
        return masking.hide(ids, selected, toy.generator(), mask_id=toy.MASK, **facts)

    function = by_count if cap else draw(st.sampled_from([by_draws, by_count, by_words]))
    sizes = {"max_length": draw(above(1 if bare else 3)), "max_predictions": cap}
    return toy.masker(function, rate=rate, special_ids=range(3), **facts, **sizes, **bare)


@st.composite
def pair_samplers(draw):
    facts = {"cls_id": toy.CLS, "sep_id": toy.SEP, "max_length": draw(above(8))}
    return toy.pair_sampler(
        lambda documents: pairs.sentence_pairs(documents, toy.generator(), **facts),
        vocab_size=draw(above(202)),
        **facts,
    )


@st.composite
def losses(draw):
    shifts, reduction = draw(st.booleans()), draw(st.sampled_from(REDUCTIONS))
    function = partial(cross_entropy, shift=shifts, reduction=reduction)
    return toy.loss(function, shifts, reduction=reduction, vocab_size=draw(above(2)))


@st.composite
def batchers(draw):
    shifts, pad_id = draw(st.booleans()), draw(st.sampled_from([0, 1]))
    return toy.batcher(
        partial(next_token_batch, pad_id=pad_id, shift=shifts, left=draw(st.booleans())),
        vocab_size=1 + pad_id + draw(ORDINARY),
        eos_id=0,
        pad_id=pad_id,
        shifts=shifts,
        max_length=draw(above(2)),
        loss=partial(cross_entropy, shift=not shifts),
    )


@st.composite
def corrupters(draw):
    noise = {"density": draw(RATES), "mean_span": draw(SPANS)}
    sentinels = range(1, 1 + draw(st.sampled_from([1, 2, 3, 30])))
    # The paper's layout needs one more sentinel, to close the target.
    closes = len(sentinels) > 1 and draw(st.booleans())
    layout = spans.paper_layout if closes else spans.released_layout

    def corrupt(ids):
        most = len(sentinels) - closes
        removed = spans.random_spans(len(ids), toy.generator(), max_spans=most, **noise)
        return layout(ids, removed, sentinels, 0)

    ids = {"sentinel_ids": sentinels, "eos_id": 0, "start_id": None}
    sizes = {"vocab_size": sentinels.stop + draw(ORDINARY), "max_length": draw(above(2))}
    return toy.corrupter(corrupt, **ids, **sizes, **noise)


@st.composite
def denoisers(draw):
    noise, shuffles = {"density": draw(RATES), "mean_span": draw(SPANS)}, draw(st.booleans())

    def denoise(ids):
        rng, body = toy.generator(), ids[:-1]
        body = denoising.permute_sentences(body, rng, stop_id=2) if shuffles else body
        return np.append(denoising.infill(body, rng, mask_id=1, **noise), 0), ids

    sizes = {"vocab_size": 3 + draw(ORDINARY), "max_length": draw(above(8))}
    return toy.denoiser(
        denoise, eos_id=0, mask_id=1, stop_id=2, shuffles=shuffles, **sizes, **noise
    )


@st.composite
def batches(draw):
    rng, size = np.random.default_rng(0), 6 + draw(ORDINARY)
    shape = draw(above(1)), draw(above(1)), draw(above(2))  # batches, rows, tokens
    texts, objective = rng.integers(6, size, shape), draw(st.sampled_from(["mlm", "clm", "span"]))
    if objective == "mlm":
        facts = {"vocab_size": size, "mask_id": toy.MASK, "rate": draw(RATES)}
        made = [masking.mask_tokens(ids, toy.ordinary(ids), rng, **facts) for ids in texts]
    elif objective == "clm":
        facts = {"shifts": draw(st.booleans()), "eos_id": toy.EOS}
        made = [
            toy.collate([np.r_[row, toy.EOS] for row in ids], shift=facts["shifts"])
            for ids in texts
        ]
    else:
        facts = {"sentinel_ids": toy.SENTINELS, "eos_id": toy.EOS}
        sides = [zip(*map(toy.corrupt, ids), strict=True) for ids in texts]
        made = [(pad(sources, toy.PAD), pad(targets, UNSCORED)) for sources, targets in sides]
    return Batches(made, objective=objective, pad_id=toy.PAD, **facts)


class Shifting(ReferenceLearner):
    def loss(self, logits, labels):
        return traced_loss(logits[:, :-1], labels[:, 1:])

    def scored(self, labels):
        return super().scored(labels[:, 1:])


@st.composite
def models(draw, families=("bert", "gpt2", "t5")):
    sizes = {"vocab_size": draw(above(5)), "max_length": draw(above(2)), "layers": 1}
    return tiny_model(draw(st.sampled_from(families)), ops=TracedOps(), **sizes)


@st.composite
def learners(draw):
    shifts = draw(st.booleans())
    learner = (Shifting if shifts else ReferenceLearner)(draw(models()))
    return learner.as_learner(shifts=shifts, accumulate=learner.accumulate)


@st.composite
def models_with_a_loss(draw):
    model = draw(models(["bert", "gpt2"]))
    score = partial(cross_entropy, shift=model.config.family == "gpt2")
    return as_subject(model, loss=lambda ids, labels: score(model.forward(ids), labels))


KINDS = maskers, pair_samplers, losses, batchers, corrupters, denoisers, batches, learners
TOPICS = "mlm", "nsp", "clm", "span", "denoise", "loss", "gradients", "parameters"


@pytest.mark.parametrize("kind", [*KINDS, models_with_a_loss], ids=lambda kind: kind.__name__)
@settings(max_examples=6, phases=[Phase.generate])  # shrinking would take minutes
@given(data=st.data(), seed=st.integers(0, 99))
def test_a_tiny_honest_subject_raises_no_alarm(kind, data, seed):
    results = SubjectRun(data.draw(kind()), Options(seed, "quick", TOPICS)).run()
    assert [result for result in results if result.verdict.broken] == []
    assert any(result.verdict.held for result in results)
