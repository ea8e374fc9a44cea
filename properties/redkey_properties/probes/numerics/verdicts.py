"""Readings, put into words."""

from collections.abc import Sequence

import numpy as np

from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, failed, passed
from redkey_properties.probes.numerics.comparison import ALLOWANCE, Reading, real_tokens
from redkey_properties.probes.numerics.diagnosis import locating as narrowing
from redkey_properties.probes.numerics.diagnosis.causes import (
    Suspect,
    altered,
    attention,
    norms,
    wiring,
)
from redkey_properties.probes.numerics.diagnosis.search import Diagnosis, diagnose
from redkey_properties.probes.numerics.loading import title
from redkey_spec.configs.config import Config
from redkey_spec.evidence import Text
from redkey_spec.precision import PRECISIONS
from redkey_spec.subjects.port import Port


def agreement(readings: Sequence[Reading]) -> Finding:
    worst = max(readings, key=lambda reading: reading.ratio)
    tokens = sum(len(reading.outputs) for reading in readings)
    outputs = "Logits" if worst.question.logits else "Hidden states (the head was not tried)"
    return passed(
        f"{outputs} are within {worst.ratio:.1f} times {worst.precision} rounding "
        f"({ALLOWANCE} is allowed), over {tokens:,} tokens of checkpoints with: "
        f"{'; '.join(dict.fromkeys(reading.exhibit.about for reading in readings))}."
    )


def blind_spots(readings: Sequence[Reading]) -> str:
    """Which of the subtler faults this precision would hide."""
    precision, config = readings[0].precision, readings[0].exhibit.config
    if not PRECISIONS[precision].coarse:
        return ""

    def shows(suspect: Suspect, reading: Reading) -> bool:
        answer = reading.question.answer(altered(reading.question.reference, [suspect]))
        return reading.distance(answer) > ALLOWANCE * reading.noise

    unseen = [
        words
        for words, suspect in _subtle_faults(config).items()
        if not any(shows(suspect, reading) for reading in readings)
    ]
    bound = ALLOWANCE * min(reading.noise for reading in readings)
    return (
        f" In {precision}, a fault that moves outputs by less than {bound:.0e} can't be resolved"
        f"{', such as ' * bool(unseen)}{', '.join(unseen)}. Check a float32 build for those."
    )


def _subtle_faults(config: Config) -> dict[str, Suspect]:
    faults = {
        "an epsilon 10 times too large": norms.epsilon(10 * config.epsilon),
        "an unbiased variance": norms.unbiased_variance(),
        "an attention scale that is 2% off": attention.scale_factor(1.02),
    }
    if other := {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}.get(config.activation):
        faults["the other form of GELU"] = wiring.activation((config.activation, other))
    return faults


def departure(context: ProbeContext[Port], readings: Sequence[Reading]) -> Finding:
    departing = [reading for reading in readings if reading.departs]
    worst = max(departing, key=lambda reading: reading.ratio)
    diagnosis = diagnose(readings)
    table = _table(readings, diagnosis)
    if diagnosis:
        after = diagnosis.residuals[readings.index(worst)]
        return failed(
            f"{_named(diagnosis, departing[0].exhibit.config)} With that in the reference too, "
            f"the residual falls from {worst.residual:.1e} to {after:.1e} "
            f"({worst.precision} noise: {worst.noise:.1e}).",
            table,
        )
    clearest = next(reading for reading in departing if reading.ratio >= worst.ratio / 30)
    clues = narrowing.guilty_parts(context, clearest), narrowing.first_departure(clearest)
    message = " ".join(filter(None, (_unexplained(clearest), *clues)))
    advice = _coarser_format(departing, len(readings))
    if advice and narrowing.is_systematic(context, departing[0]):
        advice = "Unlike rounding noise, the same error returns when the weights are jittered."
    return failed(message, table, notes=[advice])


def _named(diagnosis: Diagnosis, config: Config) -> str:
    best, *rivals = (
        ". Also, ".join(suspect.words(config) for suspect in theory)
        for theory in diagnosis.theories
    )
    others = "".join(f" Or, which these checkpoints can't tell from it: {r}." for r in rivals)
    return f"{best[0].upper()}{best[1:]}.{others}"


def _unexplained(reading: Reading) -> str:
    where = f"on {title(reading.exhibit)}"
    if np.isfinite(reading.residual):
        return (
            f"Outputs are {reading.residual:.1e} from the reference {where}; {reading.precision} "
            f"noise is {reading.noise:.1e}. This is unexplained: no known cause or pair fits."
        )
    slots = np.argwhere(real_tokens(reading.question.inputs))
    row, slot = slots[np.isfinite(reading.outputs).all(axis=1).argmin()]
    return f"Output {slot} of row {row} is not finite {where}. This is unexplained."


def _coarser_format(departing: Sequence[Reading], tried: int) -> str:
    """Rounding that was not declared departs everywhere, and by about its own size."""
    if len(departing) < tried:
        return ""

    def ratio(precision: str) -> float:
        return max(reading.residual / reading.question.noise(precision) for reading in departing)

    coarse = (name for name, precision in PRECISIONS.items() if precision.coarse)
    fitting = [name for name in coarse if 1 / ALLOWANCE < ratio(name) <= ALLOWANCE]
    if not fitting:
        return ""
    return f"Rounding to {fitting[0]} is this large. If the port does that, declare `precision=`."


def _table(readings: Sequence[Reading], diagnosis: Diagnosis | None) -> Text:
    lines = [f"{'checkpoint':12} residual    noise" + "    after" * bool(diagnosis)]
    for index, reading in enumerate(readings):
        after = f"  {diagnosis.residuals[index]:7.1e}" if diagnosis else ""
        figures = f"{reading.residual:8.1e}  {reading.noise:7.1e}{after}"
        lines.append(f"{reading.exhibit.name:12} {figures}{'  departs' * reading.departs}")
    return Text("\n".join(lines))
