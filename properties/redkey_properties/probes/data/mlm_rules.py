"""What must hold of every masked batch."""

import numpy as np

from redkey_impl.objectives import Flags
from redkey_properties.findings import Finding, failed
from redkey_properties.probes.data.mlm_sample import MASKING, Masked, require_labels_in_place
from redkey_properties.probes.data.returned import excerpt
from redkey_properties.registry import probe
from redkey_properties.trial import Trial
from redkey_spec import mlm
from redkey_spec.data_subjects import Masker


def breach(batch: Masked, wrong: Flags, complaint: str, note: str = "") -> Finding | None:
    """The first wrong position. `complaint` may name its {id}, {input} and {label}."""
    if not wrong.any():
        return None
    row, column = np.argwhere(wrong)[0]
    rows = {"ids": batch.ids[row], "inputs": batch.inputs[row], "labels": batch.labels[row]}
    found = {name.removesuffix("s"): values[column] for name, values in rows.items()}
    if batch.plan.pieces:
        rows["words"] = batch.words[row]
    message = f"At position {column} of row {row}, {complaint.format(**found)}."
    return failed(message, excerpt(rows, column), notes=[note])


@probe(mlm.OUTPUT, Masker)
def output(trial: Trial[Masker]) -> Finding:
    return MASKING.coverage(trial)


@probe(mlm.LABELS, Masker)
def labels(trial: Trial[Masker]) -> Finding:
    def rule(batch: Masked) -> Finding | None:
        wrong = batch.scored & (batch.labels != batch.ids)
        copied = wrong.any() and (batch.labels == batch.inputs)[wrong].all()
        note = "Were the labels copied after the masking?" if copied else ""
        return breach(batch, wrong, "the label is {label}, but the token was {id}", note)

    return MASKING.hold(trial, rule)


@probe(mlm.SPECIALS, Masker)
def specials(trial: Trial[Masker]) -> Finding:
    def rule(batch: Masked) -> Finding | None:
        touched = (batch.scored | (batch.inputs != batch.ids)) & ~batch.ordinary
        outcome = "was not spared: the input is {input}, and the label {label}"
        return breach(batch, touched & batch.real, f"the special token {{id}} {outcome}") or (
            breach(batch, touched, f"padding {outcome}")
        )

    require_labels_in_place(trial)
    finding = MASKING.hold(trial, rule)
    if not finding.verdict.broken or trial.subject.padding != "both":
        return finding
    broken_on_left = {not batch.real[:, 0].all() for batch in MASKING.sample(trial) if rule(batch)}
    if broken_on_left == {True}:
        return finding.plus(note='If rows are never padded on the left, declare padding="right".')
    return finding


@probe(mlm.UNTOUCHED, Masker)
def untouched(trial: Trial[Masker]) -> Finding:
    def rule(batch: Masked) -> Finding | None:
        changed = (batch.inputs != batch.ids) & batch.ordinary & ~batch.selected
        return breach(batch, changed, "the token {id} became {input}, but has no label")

    require_labels_in_place(trial)
    return MASKING.hold(trial, rule)
