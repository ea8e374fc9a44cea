"""Which mask, the exact one or a finite constant, gives a port's outputs at extreme scores."""

from collections.abc import Iterator, Sequence
from itertools import permutations, product

import numpy as np

from redkey_properties.probes.numerics.comparison import ALLOWANCE, Reading, far_apart, token_errors
from redkey_properties.probes.numerics.diagnosis.causes import Suspect, altered, attention
from redkey_properties.probes.numerics.extremes import Extreme
from redkey_spec.configs.config import Config

# The released code's comes first, then other round numbers and the limits of 16-bit formats.
_CONSTANTS = [-1e4, -1e3, -1e5, -1e6, -65504.0, -32768.0]
_CONSTANTS += [-digit * 10.0**power for power in (4, 3, 2, 5) for digit in (5, 3, 2)]
_FORMS = attention.mask_added, attention.mask_set

# Of the tokens: a near-tie may fall the other way in the port and in none of ours.
STRAY_SHARE = 0.05


def agrees(reading: Reading, mask: Sequence[Suspect] = ()) -> bool:
    """The noise rule, against the reference with this mask."""
    question, exhibit = reading.question, reading.exhibit
    exact = question.answer(altered(question.reference, mask)) if mask else question.exact
    if not (isinstance(exhibit, Extreme) and exhibit.near_ties):
        noise = question.noise(reading.precision, mask) if mask else reading.noise
        return reading.distance(exact) <= ALLOWANCE * noise
    # A broken near-tie moves a whole token, so the tokens that moved are counted instead.
    rounded = question.answer(altered(question.rounded(reading.precision), mask))
    least = ALLOWANCE * float(np.median(token_errors(rounded, exact)))
    ours, ports = (~far_apart(outputs, exact, least) for outputs in (rounded, reading.outputs))
    stray = STRAY_SHARE + 2 / exhibit.config.vocab_size  # one near-tie recurs with its token
    return bool(ports.mean() > max(1 - stray, 0) * ours.mean() ** ALLOWANCE)


def finite_mask(departing: Sequence[Reading], readings: Sequence[Reading]) -> str:
    """The words for a finite mask with which the reference gives every reading. Else empty."""
    config = readings[0].exhibit.config
    if not all(map(_mask_matters, departing)):
        return ""
    telling_first = dict.fromkeys([*reversed(departing), *readings])
    for mask in _masks(config):
        if all(agrees(reading, mask) for reading in telling_first):
            return ", and ".join(suspect.words(config) for suspect in mask)
    return ""


def _mask_matters(reading: Reading) -> bool:
    """Whether even the weakest of the masks changes the answer. If not, none need be tried."""
    question = reading.question
    weakest = (altered(question.reference, [form(max(_CONSTANTS))]) for form in _FORMS)
    return any(not np.allclose(question.answer(model), question.exact) for model in weakest)


def _masks(config: Config) -> Iterator[list[Suspect]]:
    for constant, form in product(_CONSTANTS, _FORMS):
        yield [form(constant)]
    if len(config.stacks) == 1:
        return
    # The causal mask and the source's may differ in form, and either may be exact.
    for constant, (causal, source) in product(_CONSTANTS, permutations((*_FORMS, None), 2)):
        mask = [causal(constant, "attention", stack="decoder")] if causal else []
        if source:
            mask += [source(constant, stack="encoder"), source(constant, "cross")]
        yield mask
