"""Probes that hold a port's values against the reference."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import (
    Finding,
    Stop,
    failed,
    inconclusive,
    passed,
    skipped,
    variant,
)
from redkey_properties.engine.registry import probe
from redkey_properties.probes.numerics import verdicts
from redkey_properties.probes.numerics.checkpoints import Exhibit, Inputs
from redkey_properties.probes.numerics.comparison import (
    Reading,
    call_forward,
    far_apart,
    outputs_of,
    read,
    real_tokens,
)
from redkey_properties.probes.numerics.extremes import far_below_zero, further
from redkey_properties.probes.numerics.loading import designs, loaded, title
from redkey_properties.probes.numerics.masks import STRAY_SHARE, agrees, finite_mask
from redkey_spec.claims import numerics
from redkey_spec.results import Verdict
from redkey_spec.subjects.port import Port

# What was read, and what became of the exhibits that the port could not take.
Session = tuple[list[Reading], list[Finding]]


def _read_all(context: ProbeContext[Port], exhibits: Sequence[Exhibit]) -> Session:
    readings, refusals = [], []
    for exhibit in exhibits:
        try:
            readings.append(read(context, exhibit))
        except Stop as stop:
            refusals.append(stop.finding)
    return readings, refusals


def _values(context: ProbeContext[Port]) -> Session:
    return _read_all(context, context.cached(designs).values())


def _judge(
    context: ProbeContext[Port], session: Session, earlier: Sequence[Reading] = ()
) -> Finding:
    """A diagnosis must account for the `earlier` readings too, which agreed."""
    readings, refusals = session
    if any(reading.departs for reading in readings):
        finding = verdicts.departure(context, [*readings, *earlier])
        return finding.plus(note=refusals[0].message) if refusals else finding
    if refusals:
        raise Stop(refusals[0])
    return verdicts.agreement(readings)


@probe(numerics.values, Port)
def values(context: ProbeContext[Port]) -> Finding:
    session = context.cached(_values)
    finding = _judge(context, session)
    if finding.verdict.held:
        return replace(finding, message=finding.message + verdicts.blind_spots(session[0]))
    return finding


def _names_a_size(port: Port) -> str:
    if port.config is None and port.checkpoint is None:
        return ""
    return "The port takes one configuration. Leave out `config=` and `checkpoint=`."


@probe(numerics.options, Port, needs=_names_a_size)
def options(context: ProbeContext[Port]) -> Finding:
    session = _read_all(context, context.cached(designs).options())
    finding = _judge(context, session, earlier=context.cached(_values)[0])
    if finding.verdict.held:
        return finding
    ignored = "; ".join(reading.exhibit.about for reading in session[0] if reading.departs)
    return finding.plus(note=f"It shows only with: {ignored}. If that is by design, say `config=`.")


def _names_a_checkpoint(port: Port) -> str:
    return "" if port.checkpoint is None else "It takes designed weights. Leave out `checkpoint=`."


@probe(numerics.extremes, Port, needs=_names_a_checkpoint)
def extremes(context: ProbeContext[Port]) -> Finding:
    first = read(context, far_below_zero(context.cached(designs)))
    exhibits = further(context.cached(designs), first.precision)
    others, refusals = _read_all(context, exhibits)
    readings = [first, *others]
    for reading in readings:
        if not np.isfinite(reading.residual):
            return failed(f"Outputs are not finite on {title(reading.exhibit)}.")
    if context.verdict(numerics.values) is Verdict.FAIL:
        precision = _precision_that_covers(context.cached(_values)[0])
        readings = [reading.judged_in(precision) for reading in readings]

    departing = [reading for reading in readings if not agrees(reading)]
    if refusals and not departing:
        raise Stop(refusals[0])
    moved = None if departing else _moved_by_hidden_tokens(context, exhibits[-1])
    if departing or (moved is not None and moved > STRAY_SHARE):
        return _departure_at_extremes(departing or readings[-1:], readings, refusals)

    length = real_tokens(first.question.inputs).shape[1]
    held = (
        f"Outputs are the reference's, up to {readings[0].precision} rounding, on rows of up to "
        f"{length} tokens with: {_abouts(readings)}."
    )
    if moved is None:
        return skipped(f"{held} To try the mask, let `forward` take `keep`.")
    return passed(f"{held} Hidden tokens stay hidden.")


def _precision_that_covers(values: Sequence[Reading]) -> str:
    """The finest precision whose rounding is as large as a known departure at ordinary scores."""
    usual = [reading for reading in values if reading.exhibit.name in ("ordinary", "long")]
    if usual and not any(reading.departs for reading in usual):
        return usual[0].precision
    for precision in ("tf32", "bfloat16"):
        if usual and all(reading.judged_in(precision).ratio <= 1 for reading in usual):
            return precision
    raise Stop(
        inconclusive(f"Outputs are finite, but too far off to compare: see {numerics.values.id}.")
    )


def _departure_at_extremes(
    departing: Sequence[Reading], readings: Sequence[Reading], refusals: Sequence[Finding]
) -> Finding:
    """A finite mask is granted only if the reference, given one, computes what the port does."""
    if mask := finite_mask(departing, readings):
        if refusals:
            raise Stop(refusals[0])
        return variant(
            "finite_mask",
            f"Hidden tokens are read with: {_abouts(departing)}. "
            f"The reference gives the same outputs if {mask}.",
        )
    first, agreeing = departing[0], [reading for reading in readings if reading not in departing]
    return failed(
        f"Outputs are {first.residual:.1e} from the reference on {title(first.exhibit)}; "
        f"{first.precision} noise is {first.noise:.1e}. No finite mask that was tried explains it.",
        notes=[
            f"It also departs with: {_abouts(departing[1:])}." if departing[1:] else "",
            f"It agrees with: {_abouts(agreeing)}." if agreeing else "",
        ],
    )


def _abouts(readings: Sequence[Reading]) -> str:
    return "; ".join(reading.exhibit.about for reading in readings)


def _moved_by_hidden_tokens(context: ProbeContext[Port], exhibit: Exhibit) -> float | None:
    """The share of outputs that move with what they must not read. None if nothing is hidden.

    The port is held against itself, which shows a leak that near-ties would cover.
    """
    with loaded(context, exhibit) as model:
        inputs = exhibit.inputs(model.extras["forward"], model.special_ids)
        changed, judged = _hidden_changed(inputs, exhibit)
        if judged is None:
            return None
        # One batch holds both, so that scales taken from the whole batch are the same for both.
        both = {name: np.concatenate([inputs[name], changed[name]]) for name in inputs}
        before, after = np.split(
            outputs_of(call_forward(context.for_subject(model), both), both), 2
        )
    return float(far_apart(after, before)[judged].mean())


def _hidden_changed(inputs: Inputs, exhibit: Exhibit) -> tuple[Inputs, Array | None]:
    """Other tokens in the padding and the late future, and which real outputs must not move."""
    config, changed = exhibit.config, dict(inputs)
    name = "target" if "target" in inputs else "ids"
    keep = inputs.get("keep", np.ones(inputs[name].shape, bool))
    hidden = {name: ~keep}
    if "decoder" in config.stacks:
        hidden[name] |= np.arange(keep.shape[1]) >= max(keep.shape[1] // 4, 1)
    if "source_keep" in inputs:
        hidden["source"] = ~inputs["source_keep"]
    for key, slots in hidden.items():
        others = np.resize(inputs[name][0, :0:-1], slots.shape)  # the first row has no padding
        changed[key] = np.where(slots, others, inputs[key])
    return changed, ~hidden[name][keep] if hidden[name].any() else None
