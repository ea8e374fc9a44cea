"""Which mask, the exact one or a finite constant, gives a port's outputs at extreme scores."""

from collections.abc import Iterator, Sequence
from itertools import permutations, product

import numpy as np

from redkey_properties.ports.causes import attention
from redkey_properties.ports.checkpoints.extreme_scores import ExtremeCheckpoint
from redkey_properties.ports.faults import Fault
from redkey_properties.ports.harness.comparison import Comparison
from redkey_spec.claims import numerics
from redkey_spec.configs.config import Config

# The released code's comes first, then other round numbers and the limits of 16-bit formats.
_CONSTANTS = [-1e4, -1e3, -1e5, -1e6, -65504.0, -32768.0]
_CONSTANTS += [-digit * 10.0**power for power in (4, 3, 2, 5) for digit in (5, 3, 2)]
_FORMS = attention.mask_added, attention.mask_set


def agrees(comparison: Comparison, mask: Sequence[Fault] = ()) -> bool:
    """Whether the claim holds against the reference with this mask."""
    reference, checkpoint = comparison.expected, comparison.checkpoint
    return numerics.extremes(
        comparison.outputs,
        reference.with_faults(mask),
        reference.rounded(comparison.precision, mask),
        checkpoint.least_noise,
        near_ties=isinstance(checkpoint, ExtremeCheckpoint) and checkpoint.near_ties,
        vocab_size=checkpoint.outline.vocab_size,
        allowance=comparison.allowance,
    )


def finite_mask(departing: Sequence[Comparison], comparisons: Sequence[Comparison]) -> str:
    """In words, a finite mask with which the reference agrees on every checkpoint, if any."""
    config = comparisons[0].oracle.config
    if not all(map(mask_matters, departing)):
        return ""
    departing_first = dict.fromkeys([*reversed(departing), *comparisons])
    for mask in _masks(config):
        if all(agrees(comparison, mask) for comparison in departing_first):
            return ", and ".join(fault.words(config) for fault in mask)
    return ""


def mask_matters(comparison: Comparison) -> bool:
    """Whether even the weakest of the masks changes the output. If not, none need be tried."""
    reference = comparison.expected
    weakest = (reference.with_faults([form(max(_CONSTANTS))]) for form in _FORMS)
    return any(not np.allclose(output, reference.exact) for output in weakest)


def _masks(config: Config) -> Iterator[list[Fault]]:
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
