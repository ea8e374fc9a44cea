"""Whether a sampler takes its logits in half precision, as one behind a bfloat16 model does."""

from dataclasses import replace
from math import log2

import numpy as np

from redkey_properties.engine.findings import Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.sampling.harness.designs import Designer
from redkey_properties.sampling.harness.draws import draw
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.claims import sampling

# In temperatures: a lead that wins 98% of the draws, and a level at which float16 rounds it away.
_LEAD, _LEVEL = 4, 2**14
_DRAWS = 128


def rounds_logits(trial: Trial[Sampler]) -> bool:
    """Whether a lead that counts near 0 is lost among large logits.

    Clipping loses it too. That is no harm, as clipping also shows on rounded logits.
    """
    temperature = trial.subject.temperature or 1
    designer = Designer(trial, sampling.declared_steps(trial.subject))
    near = replace(designer.design("a lead", np.array([_LEAD * temperature, 0])), draws=_DRAWS)
    level = 2 ** round(log2(_LEVEL * temperature))
    far = replace(near, constant=level - near.logits[1])
    try:
        lost_near, lost_far = (draws.counts[1:].sum() for draws in draw(trial, [near, far]))
    except Stop:  # which the claims will meet again, if it is a fault
        return False
    return bool(lost_far > 3 * lost_near + _DRAWS / 8)
