"""Probes that hold a port's values against the reference."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.findings import Finding, Stop, failed, inconclusive, passed, skipped, variant
from redkey_properties.ports import verdicts
from redkey_properties.ports.causes import altered, attention
from redkey_properties.ports.exhibits import Exhibit, Inputs
from redkey_properties.ports.loading import designs, loaded
from redkey_properties.ports.readings import Question, Reading, call_forward, outputs_of, read
from redkey_properties.ports.scales import EXTREME_SCORE
from redkey_properties.registry import probe
from redkey_properties.trial import Trial
from redkey_spec.numerics import EXTREMES, OPTIONS, VALUES
from redkey_spec.port_subject import Port

# What was read, and what became of the exhibits that the port could not take.
Session = tuple[list[Reading], list[Finding]]


def _read_all(trial: Trial[Port], exhibits: Sequence[Exhibit]) -> Session:
    readings, refusals = [], []
    for exhibit in exhibits:
        try:
            readings.append(read(trial, exhibit))
        except Stop as stop:
            refusals.append(stop.finding)
    return readings, refusals


def _values(trial: Trial[Port]) -> Session:
    return _read_all(trial, trial.shared(designs).values())


def _judge(trial: Trial[Port], session: Session, earlier: Sequence[Reading] = ()) -> Finding:
    """A diagnosis must account for the `earlier` readings too, which agreed."""
    readings, refusals = session
    if any(reading.departs for reading in readings):
        finding = verdicts.departure(trial, [*readings, *earlier])
        return finding.plus(note=refusals[0].message) if refusals else finding
    if refusals:
        raise Stop(refusals[0])
    return verdicts.agreement(readings)


@probe(VALUES, Port)
def values(trial: Trial[Port]) -> Finding:
    session = trial.shared(_values)
    finding = _judge(trial, session)
    if finding.verdict.held:
        return replace(finding, message=finding.message + verdicts.blind_spots(session[0]))
    return finding


def _names_a_size(port: Port) -> str:
    fixed = port.config is not None or port.checkpoint is not None
    return "The port takes one configuration. Leave out `config=` and `checkpoint=`." * fixed


@probe(OPTIONS, Port, needs=_names_a_size)
def options(trial: Trial[Port]) -> Finding:
    session = _read_all(trial, trial.shared(designs).options())
    finding = _judge(trial, session, earlier=trial.shared(_values)[0])
    if finding.verdict.held:
        return finding
    ignored = "; ".join(reading.exhibit.about for reading in session[0] if reading.departs)
    return finding.plus(note=f"It shows only with: {ignored}. If that is by design, say `config=`.")


def _names_a_checkpoint(port: Port) -> str:
    return "It takes designed weights. Leave out `checkpoint=`." * (port.checkpoint is not None)


@probe(EXTREMES, Port, needs=_names_a_checkpoint)
def extremes(trial: Trial[Port]) -> Finding:
    """Rounding decides near-ties at such scores, so the port is held against itself."""
    if any(reading.precision == "float16" for reading in trial.shared(_values)[0]):
        return inconclusive("float16 can't hold scores large enough to overcome a mask.")
    exhibit = trial.shared(designs).extreme()
    with loaded(trial, exhibit) as model:
        inputs = exhibit.inputs(model.extras["forward"], model.special_ids)
        changed, judged = _hidden_changed(inputs, exhibit)
        # One batch holds both, so that scales taken from the whole batch are the same for both.
        both = {name: np.concatenate([inputs[name], changed[name]]) for name in inputs}
        outputs = outputs_of(call_forward(trial.about(model), both), both)
    scores = f"scores of about {EXTREME_SCORE:.0e}"
    if not np.isfinite(outputs).all():
        cause = "Likely cause: the softmax does not subtract the largest visible score."
        return failed(f"Outputs are not finite at {scores}.", notes=[cause])
    if judged is None:
        return skipped(
            f"Outputs are finite at {scores}. To try the mask, let `forward` take `keep`."
        )
    before, after = np.split(outputs, 2)
    moved = _far(before, after)[judged]
    if moved.mean() < 0.05:  # rows may round differently, and so break a near-tie differently
        return passed(f"At {scores}, outputs are finite and hidden tokens stay hidden.")
    question = Question(exhibit, inputs, before.shape[1] != exhibit.config.width)
    return variant(
        "finite_mask",
        f"At {scores}, hidden tokens moved {moved.sum()} of {len(moved)} outputs: "
        f"{_mask_constant(question, before)}. Ordinary scores do not overcome it.",
    )


def _hidden_changed(inputs: Inputs, exhibit: Exhibit) -> tuple[Inputs, Array | None]:
    """Other tokens in the padding and the late future, and which real outputs must not move."""
    config, changed = exhibit.config, dict(inputs)
    name = "target" if "target" in inputs else "ids"
    keep = inputs.get("keep", np.ones(inputs[name].shape, bool))
    hidden = {name: ~keep}
    if "decoder" in config.stacks:
        hidden[name] |= np.arange(keep.shape[1]) >= keep.shape[1] // 4
    if "source_keep" in inputs:
        hidden["source"] = ~inputs["source_keep"]
    for key, slots in hidden.items():
        others = np.resize(inputs[name][0, :0:-1], slots.shape)  # the first row has no padding
        changed[key] = np.where(slots, others, inputs[key])
    return changed, ~hidden[name][keep] if hidden[name].any() else None


def _far(one: Array, other: Array) -> Array:
    return np.linalg.norm(one - other, axis=1) > 0.05 * np.linalg.norm(one, axis=1)


def _mask_constant(question: Question, outputs: Array) -> str:
    """The round constant that reproduces the outputs, if just one does."""
    forms = attention.mask_added, attention.mask_set
    fitting = [
        suspect
        for suspect in (form(-(10.0**power)) for form in forms for power in (3, 4, 5))
        if not _far(outputs, question.answer(altered(question.reference, [suspect]))).any()
    ]
    if len(fitting) != 1:
        return "the mask is a finite constant"
    return fitting[0].words(question.exhibit.config)
