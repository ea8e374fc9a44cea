"""No valid model is too small to be judged."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from redkey_impl.models import T5, Bart, Bert, Gpt
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun
from redkey_properties.reference.features import packed_forward
from redkey_properties.selftest.catalogue.models.designs import RotaryGpt, chunked_forward
from redkey_properties.selftest.catalogue.models.kit import tiny, to_subject, with_forward

pytestmark = pytest.mark.slow


@settings(max_examples=8, phases=[Phase.generate])
@given(
    kind=st.sampled_from([Bert, Gpt, RotaryGpt, T5, Bart]),
    max_length=st.integers(2, 5),
    vocab_size=st.integers(6, 9),
    form=st.sampled_from(["plain", "packed", "chunked"]),
    facts=st.fixed_dictionaries(
        {},
        optional={
            "window": st.integers(1, 3),
            "mask_id": st.just(3),
            "precision": st.sampled_from(["bfloat16", "int8"]),
            "padding": st.sampled_from(["left", "right"]),
        },
    ),
    seed=st.integers(0, 3),
)
def test_a_tiny_honest_model_raises_no_alarm(kind, max_length, vocab_size, form, facts, seed):
    model = tiny(kind, max_length=max_length, vocab_size=vocab_size, layers=1, width=16)
    facts["layers"] = None  # so that a window only relaxes what must be read
    if form == "packed" and isinstance(model, Bert | Gpt):
        subject = to_subject(model, forward=packed_forward(model), **facts)
    elif form == "chunked" and isinstance(model, Bert | Gpt):
        subject = with_forward(model, chunked_forward(model, 2), chunk=2, **facts)
    else:
        subject = to_subject(model, **facts)
    results = SubjectRun(subject, Options(seed, "quick")).run()
    assert [(r.claim, r.message, r.evidence) for r in results if r.verdict.broken] == []
