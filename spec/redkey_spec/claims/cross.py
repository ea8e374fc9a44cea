"""In an encoder-decoder, every position of the target reads the whole source."""

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Forward, ModelInputs
from redkey_spec.relations import Moved, Same
from redkey_spec.visibility import pairs


@claim("cross.any_length", source="T5, section 3.2.1", rests_on=["causal.no_length"])
def any_length(forward: Forward, inputs: ModelInputs) -> Same:
    """The source is read in the same way whether the target is shorter, as long, or longer."""
    shorter = inputs.part(slots=slice(-1))
    routes = f"a target of {len(inputs.slots)} tokens and one of {len(shorter.slots)}"
    return Same(forward(inputs)[:, :-1], forward(shorter), routes, at=np.s_[:, :-1])


@claim(
    "cross.whole_source",
    source="T5, section 3.2.1",
    rests_on=["determinism.no_trace"],
    consults=["batch.independent"],
    figures=lambda: [
        pairs("T5's cross-attention", "BOS <S0> red key <S1>", "<S0> .", causal=False)
    ],
)
def whole_source(inputs: ModelInputs, others: ModelInputs, key: int) -> Moved:
    """Every target position depends on every source token."""
    token = inputs.source_keep & (np.arange(inputs.source.shape[1]) == key)
    changed = inputs.changed(others, source=token)
    return Moved(inputs, changed, inputs.keep & token[:, [key]], f"Changing source token {key}")
