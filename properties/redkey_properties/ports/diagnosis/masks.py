"""What a departure at extreme scores amounts to: a finite mask, or a fault of some other kind."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from redkey_properties.engine.findings import Finding, Stop, variant
from redkey_properties.ports.causes import attention
from redkey_properties.ports.causes.table import Fault
from redkey_properties.ports.checkpoints.extreme_scores import ExtremeCheckpoint
from redkey_properties.ports.diagnosis.explain import clues
from redkey_properties.ports.harness.agreement import listed
from redkey_properties.ports.harness.caller import PortCase
from redkey_properties.ports.harness.comparison import Comparison
from redkey_properties.ports.harness.extremes import AtExtremes, holds_for
from redkey_properties.ports.harness.loading import on_checkpoint
from redkey_properties.ports.oracles.oracle import real_tokens
from redkey_spec.configs.config import Config

_LIKE_SIZE = 30  # two departures within this factor may be one fault's
# The released code's comes first, then other round numbers and the limits of 16-bit formats.
_CONSTANTS = [-1e4, -1e3, -1e5, -1e6, -65504.0, -32768.0]
_CONSTANTS += [-digit * 10.0**power for power in (4, 3, 2, 5) for digit in (5, 3, 2)]
_FORMS = attention.mask_added, attention.mask_set


def of_extremes(port: AtExtremes, case: PortCase, failure: Finding) -> Finding:
    """A finite mask is granted only if the reference, given one, computes what the port does."""
    if port.refusal(case):
        return failure
    if case.checkpoint.title not in failure.message:
        failure = on_checkpoint(case.checkpoint, failure)
    if not np.isfinite((first := port.compare(case)).residual):
        return _at_ordinary_scores(port, first, failure) or failure
    taken = {each: port.compare(each) for each in port.tried if not port.refusal(each)}
    judged = {each: comparison.judged_in(port.allowed) for each, comparison in taken.items()}
    comparisons, first = list(judged.values()), judged[case]
    departing = [each for each in comparisons if each is first or not holds_for(each)]
    if elsewhere := _at_ordinary_scores(port, first, failure):
        return elsewhere
    if all(map(_mask_matters, departing)):
        if mask := _finite_mask(departing, comparisons):
            read = f"Hidden tokens are read with: {listed(departing)}."
            same = variant("finite_mask", f"{read} The reference gives the same outputs if {mask}.")
            return port.refusals[0].finding if port.refusals else same
        failure = failure.adding("No finite mask that was tried explains it.")
    others = [each for each in departing if each is not first]
    agreeing = [each for each in comparisons if each not in departing]
    failure = failure.plus(note=f"It also departs with: {listed(others)}." if others else "")
    return failure.plus(note=f"It agrees with: {listed(agreeing)}." if agreeing else "")


def _at_ordinary_scores(port: AtExtremes, extreme: Comparison, failure: Finding) -> Finding | None:
    """These batches are the largest, so a fault may show here that is not about the scores."""
    assert isinstance(extreme.checkpoint, ExtremeCheckpoint)
    try:
        control = port.compare(PortCase(extreme.checkpoint.control()))
    except Stop:
        return None
    control = control.judged_in(extreme.precision).strictest
    # A faint fault of another kind must not take the blame.
    if not control.departs or control.residual < extreme.residual / _LIKE_SIZE:
        return None
    rows, length = real_tokens(control.expected.inputs).shape
    size = f", by {control.residual:.1e}" if np.isfinite(control.residual) else ""
    words = f"It departs at ordinary scores too{size}, on the same {rows} rows of {length} tokens."
    return replace(failure, message=" ".join([failure.message, words, *clues(port, control)]))


def _finite_mask(departing: Sequence[Comparison], comparisons: Sequence[Comparison]) -> str:
    """In words, one with which the reference agrees on every checkpoint, if there is any."""
    config = comparisons[0].oracle.config
    departing_first = dict.fromkeys([*reversed(departing), *comparisons])
    for mask in _masks(config):
        if all(holds_for(comparison, mask) for comparison in departing_first):
            return ", and ".join(fault.words(config) for fault in mask)
    return ""


def _mask_matters(comparison: Comparison) -> bool:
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
