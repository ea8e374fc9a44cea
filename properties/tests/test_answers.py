"""A model is not asked the same question twice, except where that is the claim."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from redkey_impl.models import tiny_model
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.selftest.catalogue import specimens
from redkey_properties.subjects.models import Decoder

LARGE = {"weights": (10**4, 10**4)}  # as it is declared, which is all that the budget knows


def asking(parameters, noise=0.0):
    """The results, and for each question the claims that asked it."""
    model, rng, claims, asked = tiny_model("gpt2"), np.random.default_rng(0), [], {}

    def forward(ids, keep):
        asked.setdefault((ids.shape, ids.tobytes(), keep.tobytes()), []).append(claims[-1].id)
        outputs = model.forward(ids, keep)
        return outputs * (1 + noise * rng.normal(size=outputs.shape)).astype(np.float32)

    @contextmanager
    def watch(claim):
        claims.append(claim)
        yield

    subject = Decoder(forward, vocab_size=96, max_length=64, parameters=parameters)
    results = SubjectRun(subject, Options(profile="quick"), watch=watch).run()
    again = Counter(claim.partition(".")[0] for askers in asked.values() for claim in askers[1:])
    return subject, results, again


@pytest.mark.parametrize("parameters", [None, LARGE])
def test_once_a_model_is_known_to_repeat_itself_no_question_is_asked_again(parameters):
    subject, results, again = asking(parameters)
    assert again["determinism"]
    assert not again.keys() & {"causal", "batch", "positions"}
    for result in results[-8:]:
        options = Options(profile="quick", claims=(result.claim,))
        assert SubjectRun(subject, options).run() == [result]


def test_a_model_that_drifts_by_rounding_is_asked_every_time():
    _, results, again = asking(LARGE, noise=1e-7)
    assert "rounding" in {result.variant for result in results}
    assert again["causal"]


@pytest.mark.parametrize(
    "name",
    [
        "source_memo_ignores_the_mask",
        "encoder_memo_ignores_the_mask",
        "encoder_in_separate_chunks",
        "nan_under_left_padding",
    ],
)
def test_a_large_models_budget_and_shared_tokens_hide_no_fault(name):
    [specimen] = [each for each in specimens() if each.name == name]
    subject = replace(specimen.build(), parameters=LARGE, config=None)
    verdicts = {result.claim: result.verdict for result in SubjectRun(subject, Options()).run()}
    assert verdicts[specimen.breaks] == "fail"
