"""A model that computes its own loss, held against its own logits."""

from dataclasses import replace

import numpy as np

from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.objectives.next_token import decoder_input
from redkey_properties.findings import Finding, Stop, failed, inconclusive, passed, skipped
from redkey_properties.probes.data.clm import shift_found
from redkey_properties.probes.data.loss_sample import one_number
from redkey_properties.registry import declared_with_start, probe
from redkey_properties.rig.rig import Rig
from redkey_properties.rig.scenes import Floats, Ids, Inputs
from redkey_properties.trial import Trial
from redkey_spec.data_subjects import UNSCORED
from redkey_spec.evidence import Rows
from redkey_spec.loss import OWN_LOGITS
from redkey_spec.model_subjects import Decoder, Encoder, EncoderDecoder, Model

# Rows, and how many labels at the end of the first are unscored.
_CASES = (1, 0), (3, 0), (3, 3)


@probe(OWN_LOGITS, Encoder, Decoder, EncoderDecoder, needs=declared_with_start("loss"))
def own_logits(trial: Trial[Model]) -> Finding:
    rig, model = Rig(trial), trial.subject
    if rig.gauge.width < model.vocab_size:
        if not np.isfinite(value := _own_loss(rig, *_example(rig, 3, 3))):
            return failed(f"The model's loss is {value}.")
        return skipped("Let `forward` return logits.")
    cases = _CASES if rig.small or trial.profile != "quick" else _CASES[-1:]
    telling = [_compare(rig, *_example(rig, rows, unscored)) for rows, unscored in cases]
    if not any(telling) and not _compare(rig, *_favourites(rig)):
        return inconclusive("The logits are so flat that a wrong shift would give this loss too.")
    return passed(
        f"Held on {sum(rows for rows, _ in cases)} rows, with and without unscored labels."
    )


def _own_loss(rig: Rig, inputs: Inputs, labels: Ids) -> float:
    theirs = np.where(labels == UNSCORED, rig.model.ignore_label, labels)
    if rig.has_source:
        return one_number(rig.call("loss", inputs, inputs.source, theirs, keep=inputs.source_keep))
    return one_number(rig.call("loss", inputs, inputs.ids, theirs))


def _compare(rig: Rig, inputs: Inputs, labels: Ids) -> bool:
    """Stop the probe if the loss is wrong. Returns whether a wrong shift would have shown."""
    shifts, logits = isinstance(rig.model, Decoder), rig.raw(inputs)
    value, expected = _own_loss(rig, inputs, labels), _loss(logits, labels, shifts)
    tolerance = (1e-4 + 4 * rig.precision.rounding) * (abs(expected) + 1)
    wrong_shifts = set(range(min(3, labels.shape[1]))) - {shifts}
    others = {steps: _loss(logits, labels, steps) for steps in wrong_shifts}
    if abs(value - expected) <= tolerance:
        return all(abs(other - expected) > 2 * tolerance for other in others.values())
    theirs = np.where(labels == UNSCORED, rig.model.ignore_label, labels)
    fitting = [steps for steps, other in others.items() if abs(value - other) <= tolerance]
    raise Stop(
        failed(
            f"The model's loss is {value:.6g}, but the cross-entropy of its logits is "
            f"{expected:.6g}.",
            inputs.show(),
            Rows({f"labels[{index}]": row for index, row in enumerate(theirs.tolist())}),
            notes=[shift_found(fitting[0], None)] if len(fitting) == 1 else [],
        )
    )


def _favourites(rig: Rig) -> tuple[Inputs, Ids]:
    """Labels that each position favours more than the others do: a wrong shift costs the most."""
    model, ordinary = rig.model, rig.trial.ordinary_ids
    inputs, labels = _example(rig, 3, 0)
    shifts = isinstance(model, Decoder)
    logits = rig.raw(inputs)[..., ordinary]  # [B,T,V]
    for slot in range(labels.shape[1] - shifts):
        lead = np.nan_to_num(logits[:, slot] - logits.mean(axis=1), nan=-np.inf)  # [B,V]
        labels[:, slot + shifts] = ordinary[lead.argmax(axis=1)]
        if rig.has_source:  # the labels are the decoder's input too
            inputs = _teacher_forced(model, inputs, labels)
            logits = rig.raw(inputs)[..., ordinary]
    return inputs, labels


def _teacher_forced(model: Model, inputs: Inputs, labels: Ids) -> Inputs:
    if not isinstance(model, EncoderDecoder):
        return inputs
    assert model.start_id is not None
    # Only labels that are unscored themselves come after the padding.
    shifted = decoder_input(labels, start_id=model.start_id, pad_id=model.pad_id or 0)
    return replace(inputs, ids=shifted)


def _example(rig: Rig, rows: int, unscored: int) -> tuple[Inputs, Ids]:
    inputs = rig.stage(rig.small_scene(8, rows, draw=unscored))
    inputs = replace(inputs, segments=0 * inputs.segments)  # `loss` is told of no segments
    labels = inputs.ids.copy()
    labels[0, max(labels.shape[1] - unscored, 2) :] = UNSCORED
    return _teacher_forced(rig.model, inputs, labels), labels


def _loss(logits: Floats, labels: Ids, steps: int) -> float:
    """With the logits at t scored against the label at t + `steps`."""
    return cross_entropy(logits[:, : labels.shape[1] - steps], labels[:, steps:])
