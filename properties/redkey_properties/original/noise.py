"""How far rounding may take a model from its original, with no tolerance to tune.

Where the original is a model of a library that redkey knows, that is emulated, by running it in
both models' precisions. Otherwise it is what such precisions usually give.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from redkey_properties.engine.findings import OriginalStop, Stop, blaming_the_original, inconclusive
from redkey_properties.engine.noise import (
    DEEP,
    FLOAT32,
    MARGIN,
    Gap,
    Noise,
    of_a_network,
    of_rotary_angles,
    usual_bound,
)
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.models.harness.folding import untouched_by
from redkey_properties.models.harness.noise import across_shapes, between_calls
from redkey_properties.original.emulation import Emulation, emulation_of
from redkey_spec.inputs import Floats, ModelInputs

_ROWS, _LENGTH = 6, 24  # of the batch on which noise is measured
_STEPS = 2  # of a format, by which two roundings of one large number may differ
_UNTIED = 0.9  # of the tokens: the rest may have met a near tie between experts, which is no noise


@dataclass(frozen=True)
class Yardstick:
    gap: Gap
    noise: Noise  # on a token's gap, in a short row
    unrelated: float  # the gap between the original's outputs for wholly different rows
    emulation: Emulation | None

    @classmethod
    def of(cls, subject: ModelCalls, original: ModelCalls) -> Self:
        coarser = max(subject.precision, original.precision, key=usual_bound)
        inputs = original.inputs(
            original.small_case(_LENGTH, _ROWS if original.small else _ROWS // 2)
        )
        with blaming_the_original():
            outputs = original.run(inputs)  # [B,T,D]
            drift = original.gap(outputs, original.run(inputs)).max()
        if drift > max(between_calls(original).bound, original.precision.floor):
            advice = "Is its dropout on? Check the original by itself."
            raise Stop(inconclusive(f"The original moves by {drift:.0e} between calls. {advice}"))
        gap = Gap.like(outputs, untouched_by(subject.profile.banned | original.profile.banned))
        layers = original.subject.layers or subject.subject.layers or DEEP
        emulation = emulation_of(original, subject, inputs.part([0]), outputs[:1])
        if emulation and emulation.is_known:
            try:
                gaps = _rounding(emulation, inputs, gap)
            except OriginalStop:  # one of its kernels takes no other format
                emulation = None
        if emulation and emulation.is_known:
            routed = emulation.routed
            rounding = float(np.quantile(gaps, _UNTIED) if routed else np.sqrt(np.mean(gaps**2)))
            noise = Noise.emulated(
                coarser, lambda: rounding, FLOAT32.floor, **of_a_network(layers * routed)
            )
        elif coarser.lossy:
            step = 2**-coarser.weight_bits if coarser.weight_bits else coarser.rounding
            noise, gap = Noise.usual(coarser, routers=layers), replace(gap, slack=_STEPS * step)
        else:
            noise = replace(across_shapes(original), routers=layers)
            with blaming_the_original():
                gap = replace(gap, slack=noise.bound / MARGIN)
        unrelated = float(np.median(gap(outputs, np.roll(outputs, 1, axis=0))))
        return cls(gap, noise, unrelated, emulation)

    def at_length(self, length: int) -> Noise:
        bound = self.noise.bound + of_rotary_angles(length)
        return replace(self.noise, measure=lambda: bound, least=bound)

    def bound_at(self, rows: list[ModelInputs], position: int) -> float:
        """Rounding may be greater at one position of these rows, such as the first, than usual."""
        if self.emulation is None or not self.emulation.is_known:
            return 0.0
        gaps = [_rounding(self.emulation, row, self.gap)[0, position] for row in rows]
        return self.noise.precision.allowance * float(np.median(gaps))


def _rounding(emulation: Emulation, inputs: ModelInputs, gap: Gap) -> Floats:
    """[B,T]: how far rounding in both models' precisions takes the original's outputs."""
    precisions = {emulation.subject.precision, emulation.original.precision}
    # Beside a lossy format's rounding float32's is nothing, and it takes half the memory.
    base = "float32" if any(precision.lossy for precision in precisions) else ""
    with blaming_the_original():
        exact = emulation.run(inputs, base)
        others = sorted({precision.name for precision in precisions} - {base})
        gaps = [gap(exact, emulation.run(inputs, precision)) for precision in others]
    return np.asarray(np.linalg.norm(gaps, axis=0))
