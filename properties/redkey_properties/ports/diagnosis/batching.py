"""Whether a departure needs a batch, or padding. A cause or a place alone would then mislead."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from redkey_properties.engine.findings import Stop
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.ports.harness import calls
from redkey_properties.ports.harness.caller import PortCaller
from redkey_properties.ports.harness.comparison import Comparison, compared
from redkey_properties.ports.oracles.oracle import Arguments, real_tokens

_IN_A_BATCH = "It departs only in a batch: each row agrees when it is run alone."
_WITH_PADDING = "It departs only in a batch with padding: each row agrees when it is run alone."
# A departure is explained only if it gets so many times smaller: one that is barely beyond the
# bound may come within it by chance.
SHRINKAGE = 8


def common_condition(port: PortCaller, departing: Iterable[Comparison]) -> str:
    """In words, what all these departures need. Empty if a row alone shows one of them."""
    conditions = set[str]()
    for comparison in departing:
        try:
            with port.loaded(comparison.checkpoint) as model:
                conditions.add(condition(model, comparison))
        except Stop:
            return ""
        if "" in conditions:
            return ""
    return _IN_A_BATCH if len(conditions) > 1 else "".join(conditions)


def condition(model: ModelCalls, comparison: Comparison) -> str:
    """The same for one departure, of a model that is loaded."""
    checkpoint, inputs = comparison.checkpoint, comparison.expected.inputs

    def cures(other: Comparison) -> bool:
        return not other.departs and other.residual < comparison.residual / SHRINKAGE

    with suppress(Stop):
        if len(real_tokens(inputs)) == 1 or not cures(_row_by_row(model, comparison)):
            return ""
        if all(inputs[name].all() for name in inputs if name.endswith("keep")):
            return _IN_A_BATCH
        unpadded = replace(checkpoint, shape=checkpoint.shape._replace(bare=True))
        cured = cures(compared(model, unpadded, comparison.precision))
        return _WITH_PADDING if cured else _IN_A_BATCH
    return ""


def _row_by_row(model: ModelCalls, comparison: Comparison) -> Comparison:
    checkpoint, inputs = comparison.checkpoint, comparison.expected.inputs
    outputs = []
    for row in range(len(real_tokens(inputs))):
        alone = _alone(inputs, row)
        returned = calls.forward(model, alone, bare=checkpoint.shape.bare)
        outputs.append(calls.outputs_of(returned, alone, checkpoint.outline))
    return replace(comparison, outputs=comparison.expected.read(np.concatenate(outputs)))


def _alone(inputs: Arguments, row: int) -> Arguments:
    """One row, without its padding."""

    def length(name: str) -> int | None:
        keep = inputs.get("source_keep" if name.startswith("source") else "keep")
        return None if keep is None else int(keep[row].sum())

    return {name: array[row : row + 1, : length(name)] for name, array in inputs.items()}
