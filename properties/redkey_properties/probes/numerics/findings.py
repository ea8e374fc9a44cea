"""Comparisons, put into words."""

from collections.abc import Iterable, Sequence

import numpy as np

from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, failed, passed
from redkey_properties.probes.numerics.causes import Fault, attention, norms, wiring
from redkey_properties.probes.numerics.diagnosis import locating
from redkey_properties.probes.numerics.diagnosis.search import Diagnosis, diagnose
from redkey_properties.probes.numerics.harness.comparison import Comparison, real_tokens
from redkey_properties.probes.numerics.harness.loading import title
from redkey_spec.configs.config import Config
from redkey_spec.evidence import Text
from redkey_spec.precision import ALLOWANCE, PRECISIONS
from redkey_spec.subjects.port import Port

# A departure is located on the simplest checkpoint that shows at least this share of the worst.
_CLEAR = 1 / 30


def listed(comparisons: Iterable[Comparison]) -> str:
    return "; ".join(dict.fromkeys(comparison.checkpoint.about for comparison in comparisons))


def how_far(comparison: Comparison) -> str:
    return (
        f"Outputs are {comparison.residual:.1e} from the reference on "
        f"{title(comparison.checkpoint)}; {comparison.precision} noise is {comparison.noise:.1e}."
    )


def agreement(comparisons: Sequence[Comparison], remarks: str = "") -> Finding:
    worst = max(comparisons, key=lambda comparison: comparison.ratio)
    tokens = sum(len(comparison.outputs) for comparison in comparisons)
    outputs = "Logits" if worst.reference.logits else "Hidden states (the head was not tried)"
    return passed(
        f"{outputs} are within {worst.ratio:.1f} times {worst.precision} rounding "
        f"({ALLOWANCE} is allowed), over {tokens:,} tokens of checkpoints with: "
        f"{listed(comparisons)}.{remarks}"
    )


def unresolved_faults(comparisons: Sequence[Comparison]) -> str:
    """Which of the subtler faults this precision would hide."""
    precision, config = comparisons[0].precision, comparisons[0].checkpoint.config
    if not PRECISIONS[precision].coarse:
        return ""

    def shows(fault: Fault, comparison: Comparison) -> bool:
        output = comparison.reference.with_faults([fault])
        return comparison.distance(output) > ALLOWANCE * comparison.noise

    unseen = [
        words
        for words, fault in _subtle_faults(config).items()
        if not any(shows(fault, comparison) for comparison in comparisons)
    ]
    bound = ALLOWANCE * min(comparison.noise for comparison in comparisons)
    examples = f", such as {', '.join(unseen)}" if unseen else ""
    return (
        f" In {precision}, a fault that moves outputs by less than {bound:.0e} can't be resolved"
        f"{examples}. Check a float32 build for those."
    )


def _subtle_faults(config: Config) -> dict[str, Fault]:
    faults = {
        "an epsilon 10 times too large": norms.epsilon(10 * config.epsilon),
        "an unbiased variance": norms.unbiased_variance(),
        "an attention scale that is 2% off": attention.scale_factor(1.02),
    }
    if other := {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}.get(config.activation):
        faults["the other form of GELU"] = wiring.activation((config.activation, other))
    return faults


def departure(context: ProbeContext[Port], comparisons: Sequence[Comparison]) -> Finding:
    departing = [comparison for comparison in comparisons if comparison.departs]
    worst = max(departing, key=lambda comparison: comparison.ratio)
    diagnosis = diagnose(comparisons)
    table = _table(comparisons, diagnosis)
    if diagnosis:
        after = diagnosis.residuals[comparisons.index(worst)]
        return failed(
            f"{_named(diagnosis, departing[0].checkpoint.config)} With that in the reference too, "
            f"the residual falls from {worst.residual:.1e} to {after:.1e} "
            f"({worst.precision} noise: {worst.noise:.1e}).",
            table,
        )
    clearest = next(each for each in departing if each.ratio >= _CLEAR * worst.ratio)
    clues = locating.departing_parts(context, clearest), locating.first_departure(clearest)
    message = " ".join(filter(None, (_unexplained(clearest), *clues)))
    advice = _coarser_format(departing, len(comparisons))
    if advice and locating.is_systematic(context, departing[0]):
        advice = "Unlike rounding noise, the same error returns when the weights are perturbed."
    return failed(message, table, notes=[advice])


def _named(diagnosis: Diagnosis, config: Config) -> str:
    best, *equals = (
        ". Also, ".join(fault.words(config) for fault in faults) for faults in diagnosis.fault_sets
    )
    others = "".join(f" Or, which these checkpoints can't tell from it: {one}." for one in equals)
    return f"{best[0].upper()}{best[1:]}.{others}"


def _unexplained(comparison: Comparison) -> str:
    if np.isfinite(comparison.residual):
        return f"{how_far(comparison)} This is unexplained: no known cause or pair fits."
    slots = np.argwhere(real_tokens(comparison.reference.inputs))
    row, slot = slots[np.isfinite(comparison.outputs).all(axis=1).argmin()]
    where = title(comparison.checkpoint)
    return f"Output {slot} of row {row} is not finite on {where}. This is unexplained."


def _coarser_format(departing: Sequence[Comparison], tried: int) -> str:
    """Rounding that was not declared departs everywhere, and by about its own size."""
    if len(departing) < tried:
        return ""

    def ratio(precision: str) -> float:
        return max(each.residual / each.reference.noise(precision) for each in departing)

    coarse = (name for name, precision in PRECISIONS.items() if precision.coarse)
    fitting = [name for name in coarse if 1 / ALLOWANCE < ratio(name) <= ALLOWANCE]
    if not fitting:
        return ""
    return f"Rounding to {fitting[0]} is this large. If the port does that, declare `precision=`."


def _table(comparisons: Sequence[Comparison], diagnosis: Diagnosis | None) -> Text:
    lines = [f"{'checkpoint':12} residual    noise" + ("    after" if diagnosis else "")]
    for index, comparison in enumerate(comparisons):
        after = f"  {diagnosis.residuals[index]:7.1e}" if diagnosis else ""
        figures = f"{comparison.residual:8.1e}  {comparison.noise:7.1e}{after}"
        mark = "  departs" if comparison.departs else ""
        lines.append(f"{comparison.checkpoint.name:12} {figures}{mark}")
    return Text("\n".join(lines))
