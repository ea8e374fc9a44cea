"""A model with one answer for each row: class logits, a score or an embedding."""

from dataclasses import replace

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Forward, ModelInputs
from redkey_spec.relations import Different, Moved

_SOURCE = "BERT, section 3 (the aggregate representation); Sentence-BERT, section 3"
_BENEATH = ["determinism.no_trace", "batch.independent"]


@claim("pooled.reads", source=_SOURCE, rests_on=_BENEATH)
def reads(inputs: ModelInputs, others: ModelInputs, slots: range) -> Moved:
    """A row's answer depends on each of its tokens."""
    changed = inputs.changed(others, np.isin(inputs.slots, slots))
    which = f"token {slots[0]}" if len(slots) == 1 else f"tokens {slots[0]} to {slots[-1]}"
    return Moved(inputs, changed, inputs.keep, f"Changing {which}", each=False)


@claim("pooled.order", source=_SOURCE, rests_on=["pooled.reads"])
def order(forward: Forward, inputs: ModelInputs) -> Different:
    """A row's answer depends on the order of its tokens.

    The first and the last stay in place, since pooling alone may tell those from the others.
    """
    ids = np.c_[inputs.ids[:, :1], inputs.ids[:, -2:0:-1], inputs.ids[:, -1:]]
    answers = (forward(each)[:, 0].ravel() for each in (inputs, replace(inputs, ids=ids)))
    complaint = "Reversing all tokens but the first and the last never moved the answer."
    return Different(next(answers), next(answers), complaint)
