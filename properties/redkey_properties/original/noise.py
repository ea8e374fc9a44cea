"""How far rounding may take a model from its original, with no tolerance to tune.

Where the original is a model of a library that redkey knows, that is measured, by running it in
both models' precisions. Otherwise it is what such precisions usually give.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.models.harness.noise import MARGIN, drift_limit, tolerance
from redkey_properties.original.gap import Gap
from redkey_properties.original.pair import Pair, blaming_the_original
from redkey_properties.ports.harness.libraries import oracle_behind
from redkey_properties.ports.oracles.oracle import Arguments, Oracle, real_tokens
from redkey_spec.claims.numerics import rms
from redkey_spec.inputs import Floats, ModelInputs
from redkey_spec.precision import PRECISIONS, Precision

_FLOAT32 = PRECISIONS["float32"]
_ROWS, _LENGTH = 6, 24  # of the batch on which noise is measured
_STEPS = 2  # of a format, by which two roundings of one large number may differ
_UNTIED = 0.9  # of the tokens: the rest may have met a near tie between experts, which is no noise
# By the bits of a weight: how far a small trained model may honestly be from its original.
_USUAL_BOUNDS = {8: PRECISIONS["int8"].ceiling, 4: 0.5, 2: 1.0}


@dataclass(frozen=True)
class Noise:
    pair: Pair
    gap: Gap
    precision: Precision  # the coarser of the two
    usual_bound: float  # on a token's gap, in a short row
    unrelated: float  # the gap between the original's outputs for wholly different rows
    oracle: Oracle | None = None

    @classmethod
    def of(cls, pair: Pair) -> Self:
        original = pair.original
        coarser = max(pair.subject.precision, original.precision, key=_usual_bound)
        inputs = original.build_inputs(original.small_case(_LENGTH, _ROWS))
        with blaming_the_original():
            outputs = original.run(inputs)  # [B,T,D]
            drift = original.gap(outputs, original.run(inputs)).max()
        gap = Gap.like(outputs, pair.choices)
        if drift > max(drift_limit(original), original.precision.floor):
            advice = "Is its dropout on? Check the original by itself."
            raise Stop(inconclusive(f"The original moves by {drift:.0e} between calls. {advice}"))

        if oracle := _oracle_that_gives(pair, inputs, outputs):
            gaps = _rounding(pair, gap, oracle, _arguments(inputs))
            noise = float(np.quantile(gaps, _UNTIED)) if oracle.outline.routed else rms(gaps)
            bound = max(coarser.allowance * noise, _FLOAT32.floor)
        elif coarser.lossy:
            step = 2**-coarser.weight_bits if coarser.weight_bits else coarser.rounding
            bound, gap = _usual_bound(coarser), replace(gap, slack=_STEPS * step)
        else:
            with blaming_the_original():
                bound = tolerance(original)
            gap = replace(gap, slack=bound / MARGIN)
        unrelated = float(np.median(gap(outputs, np.roll(outputs, 1, axis=0))))
        return cls(pair, gap, coarser, bound, unrelated, oracle)

    def bound(self, length: int) -> float:
        """Rotary angles are products with the position, so float32 rounds far ones more."""
        return self.usual_bound + _FLOAT32.rounding * length

    def bound_at(self, rows: list[ModelInputs], position: int) -> float:
        """Rounding may be greater at one position of these rows, such as the first, than usual."""
        if self.oracle is None:
            return 0.0
        gaps = [_rounding(self.pair, self.gap, self.oracle, _arguments(r))[position] for r in rows]
        return self.precision.allowance * float(np.median(gaps))


def _usual_bound(precision: Precision) -> float:
    return _USUAL_BOUNDS.get(precision.weight_bits, precision.ceiling)


def _arguments(inputs: ModelInputs) -> Arguments:
    """For an oracle, of rows without padding."""
    if inputs.source.size:
        return {"source": inputs.source, "target": inputs.ids}
    return {"ids": inputs.ids}


def _outputs(pair: Pair, oracle: Oracle, inputs: Arguments, precision: str) -> Floats:
    """[tokens,D], in the original's form: a pooled head's answer stands at each token."""
    logits = pair.original.output_profile.width == oracle.outline.head_width
    outputs: Floats = oracle.outputs(inputs, logits, precision=precision)
    pooled = logits and oracle.outline.pooled
    return outputs.repeat(real_tokens(inputs).shape[1], axis=0) if pooled else outputs


def _rounding(pair: Pair, gap: Gap, oracle: Oracle, inputs: Arguments) -> Floats:
    """[tokens]: how far rounding in both models' precisions takes the oracle's outputs."""
    precisions = {pair.subject.precision, pair.original.precision}
    # Beside a lossy format's rounding float32's is nothing, and it takes half the memory.
    base = "float32" if any(precision.lossy for precision in precisions) else ""
    exact = _outputs(pair, oracle, inputs, base)
    gaps = [
        gap(exact, _outputs(pair, oracle, inputs, precision.name))
        for precision in precisions
        if precision.name != base
    ]
    return np.asarray(np.linalg.norm(gaps, axis=0))


def _oracle_that_gives(pair: Pair, inputs: ModelInputs, outputs: Floats) -> Oracle | None:
    """The original's function may do more than call the model that it holds."""
    original = pair.original
    oracle = oracle_behind(original.model)
    if oracle is None:
        return None
    try:
        own = _outputs(pair, oracle, _arguments(inputs), "float32")
    except Stop:  # a head may refuse a batch
        return None
    if own.size != outputs.size:
        return None
    gap = np.median(original.gap(outputs, own.reshape(outputs.shape)))
    return oracle if gap <= original.precision.ceiling else None
