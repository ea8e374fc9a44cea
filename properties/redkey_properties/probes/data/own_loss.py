"""A model that computes its own loss, held against its own logits."""

from dataclasses import replace

import numpy as np

from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.objectives.next_token import decoder_input
from redkey_properties.findings import Finding, failed, inconclusive, passed, skipped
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
        return skipped("Let `forward` return logits.")
    shifts, telling = isinstance(model, Decoder), False
    cases = _CASES if rig.small or trial.profile != "quick" else _CASES[-1:]
    for rows, unscored in cases:
        inputs, labels = _example(rig, rows, unscored)
        logits = rig.raw(inputs)
        theirs = np.where(labels == UNSCORED, model.ignore_label, labels)
        if rig.has_source:
            returned = rig.call("loss", inputs, inputs.source, theirs, keep=inputs.source_keep)
        else:
            returned = rig.call("loss", inputs, inputs.ids, theirs)
        value, expected = one_number(returned), _loss(logits, labels, shifts)
        tolerance = (1e-4 + 4 * rig.precision.rounding) * (abs(expected) + 1)
        others = {steps: _loss(logits, labels, steps) for steps in {0, 1, 2} - {shifts}}
        telling |= all(abs(other - expected) > tolerance for other in others.values())
        if not abs(value - expected) <= tolerance:
            return failed(
                f"The model's loss is {value:.6g}, but the cross-entropy of its logits is "
                f"{expected:.6g}.",
                inputs.show(),
                Rows({f"labels[{index}]": row for index, row in enumerate(theirs.tolist())}),
                notes=[
                    shift_found(steps, None)
                    for steps, other in others.items()
                    if abs(value - other) <= tolerance
                ],
            )
    if not telling:
        return inconclusive("The logits are so flat that a wrong shift would give this loss too.")
    return passed(
        f"Held on {sum(rows for rows, _ in cases)} rows, with and without unscored labels."
    )


def _example(rig: Rig, rows: int, unscored: int) -> tuple[Inputs, Ids]:
    model = rig.model
    inputs = rig.stage(rig.small_scene(8, rows, draw=unscored))
    inputs = replace(inputs, segments=0 * inputs.segments)  # `loss` is told of no segments
    labels = inputs.ids.copy()
    labels[0, max(labels.shape[1] - unscored, 2) :] = UNSCORED
    if isinstance(model, EncoderDecoder):
        assert model.start_id is not None
        # Only labels that are unscored themselves come after the padding.
        shifted = decoder_input(labels, start_id=model.start_id, pad_id=model.pad_id or 0)
        inputs = replace(inputs, ids=shifted)
    return inputs, labels


def _loss(logits: Floats, labels: Ids, steps: int) -> float:
    """With the logits at t scored against the label at t + `steps`."""
    return cross_entropy(logits[:, : labels.shape[1] - steps], labels[:, steps:])
