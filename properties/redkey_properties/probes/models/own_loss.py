"""A model that computes its own loss, held against its own logits."""

from dataclasses import replace

import numpy as np

from redkey_impl.objectives.cross_entropy import cross_entropy
from redkey_impl.objectives.next_token import decoder_input
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding, Stop, failed, inconclusive, passed, skipped
from redkey_properties.engine.registry import probe
from redkey_properties.probes.data.clm import shift_found
from redkey_properties.probes.data.loss_sample import one_number
from redkey_properties.probes.models.harness.evidence import show
from redkey_properties.probes.models.harness.generation import declared_with_start
from redkey_properties.probes.models.harness.model_runner import ModelRunner
from redkey_spec.claims import loss
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Floats, Ids, ModelInputs
from redkey_spec.subjects.data import UNSCORED
from redkey_spec.subjects.models import Decoder, Encoder, EncoderDecoder, Model

# Rows, and how many labels at the end of the first are unscored.
_CASES = (1, 0), (3, 0), (3, 3)


@probe(loss.own_logits, Encoder, Decoder, EncoderDecoder, needs=declared_with_start("loss"))
def own_logits(context: ProbeContext[Model]) -> Finding:
    runner, model = ModelRunner(context), context.subject
    if runner.output_profile.width < model.vocab_size:
        if not np.isfinite(value := _own_loss(runner, *_example(runner, 3, 3))):
            return failed(f"The model's loss is {value}.")
        return skipped("Let `forward` return logits.")
    cases = _CASES if runner.small or context.options.profile != "quick" else _CASES[-1:]
    telling = [_compare(runner, *_example(runner, rows, unscored)) for rows, unscored in cases]
    if not any(telling) and not _compare(runner, *_favourites(runner)):
        return inconclusive("The logits are so flat that a wrong shift would give this loss too.")
    return passed(
        f"Held on {sum(rows for rows, _ in cases)} rows, with and without unscored labels."
    )


def _own_loss(runner: ModelRunner, inputs: ModelInputs, labels: Ids) -> float:
    theirs = np.where(labels == UNSCORED, runner.model.ignore_label, labels)
    if runner.has_source:
        return one_number(
            runner.call("loss", inputs, inputs.source, theirs, keep=inputs.source_keep)
        )
    return one_number(runner.call("loss", inputs, inputs.ids, theirs))


def _compare(runner: ModelRunner, inputs: ModelInputs, labels: Ids) -> bool:
    """Stop the probe if the loss is wrong. Returns whether a wrong shift would have shown."""
    shifts, logits = isinstance(runner.model, Decoder), runner.raw(inputs)
    value, expected = _own_loss(runner, inputs, labels), _loss(logits, labels, shifts)
    tolerance = (1e-4 + 4 * runner.precision.rounding) * (abs(expected) + 1)
    wrong_shifts = set(range(min(3, labels.shape[1]))) - {shifts}
    others = {steps: _loss(logits, labels, steps) for steps in wrong_shifts}
    if abs(value - expected) <= tolerance:
        return all(abs(other - expected) > 2 * tolerance for other in others.values())
    theirs = np.where(labels == UNSCORED, runner.model.ignore_label, labels)
    fitting = [steps for steps, other in others.items() if abs(value - other) <= tolerance]
    raise Stop(
        failed(
            f"The model's loss is {value:.6g}, but the cross-entropy of its logits is "
            f"{expected:.6g}.",
            show(inputs),
            Rows({f"labels[{index}]": row for index, row in enumerate(theirs.tolist())}),
            notes=[shift_found(fitting[0], None)] if len(fitting) == 1 else [],
        )
    )


def _favourites(runner: ModelRunner) -> tuple[ModelInputs, Ids]:
    """Labels that each position favours more than the others do: a wrong shift costs the most."""
    model, ordinary = runner.model, runner.context.ordinary_ids
    inputs, labels = _example(runner, 3, 0)
    shifts = isinstance(model, Decoder)
    logits = runner.raw(inputs)[..., ordinary]  # [B,T,V]
    for slot in range(labels.shape[1] - shifts):
        lead = np.nan_to_num(logits[:, slot] - logits.mean(axis=1), nan=-np.inf)  # [B,V]
        labels[:, slot + shifts] = ordinary[lead.argmax(axis=1)]
        if runner.has_source:  # the labels are the decoder's input too
            inputs = _teacher_forced(model, inputs, labels)
            logits = runner.raw(inputs)[..., ordinary]
    return inputs, labels


def _teacher_forced(model: Model, inputs: ModelInputs, labels: Ids) -> ModelInputs:
    if not isinstance(model, EncoderDecoder):
        return inputs
    assert model.start_id is not None
    # Only labels that are unscored themselves come after the padding.
    shifted = decoder_input(labels, start_id=model.start_id, pad_id=model.pad_id or 0)
    return replace(inputs, ids=shifted)


def _example(runner: ModelRunner, rows: int, unscored: int) -> tuple[ModelInputs, Ids]:
    inputs = runner.build_inputs(runner.small_case(8, rows, draw=unscored))
    inputs = replace(inputs, segments=0 * inputs.segments)  # `loss` is told of no segments
    labels = inputs.ids.copy()
    labels[0, max(labels.shape[1] - unscored, 2) :] = UNSCORED
    return _teacher_forced(runner.model, inputs, labels), labels


def _loss(logits: Floats, labels: Ids, steps: int) -> float:
    """With the logits at t scored against the label at t + `steps`."""
    return cross_entropy(logits[:, : labels.shape[1] - steps], labels[:, steps:])
