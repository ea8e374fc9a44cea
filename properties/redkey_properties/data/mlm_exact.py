"""What must hold of every masked batch."""

import numpy as np

from redkey_properties.data.mends import naming_slips_of
from redkey_properties.data.mlm_sample import MASKING, Masked, require_labels_in_place
from redkey_properties.data.returned import excerpt
from redkey_properties.engine.findings import Finding, failed
from redkey_properties.engine.registry import probe
from redkey_properties.engine.trial import Trial
from redkey_properties.subjects.data import Masker
from redkey_spec.claims import mlm
from redkey_spec.inputs import Mask


def failure(batch: Masked, wrong: Mask, complaint: str, note: str = "") -> Finding | None:
    """The first wrong position. `complaint` may name its {id}, {input} and {label}."""
    if not wrong.any():
        return None
    row, column = np.argwhere(wrong)[0]
    rows = {"ids": batch.ids[row], "inputs": batch.inputs[row], "labels": batch.labels[row]}
    found = {name.removesuffix("s"): values[column] for name, values in rows.items()}
    if batch.case.pieces:
        rows["words"] = batch.words[row]
    message = f"At position {column} of row {row}, {complaint.format(**found)}."
    return failed(message, excerpt(rows, column), notes=[note])


@probe(mlm.output, Masker)
@naming_slips_of("mask", MASKING)
def output(trial: Trial[Masker]) -> Finding:
    return MASKING.check(trial)


@probe(mlm.labels, Masker)
def labels(trial: Trial[Masker]) -> Finding:
    def test(batch: Masked) -> Finding | None:
        wrong = ~mlm.labels(batch.ids, batch.labels)
        copied = wrong.any() and (batch.labels == batch.inputs)[wrong].all()
        note = "Were the labels copied after the masking?" if copied else ""
        return failure(batch, wrong, "the label is {label}, but the token was {id}", note)

    finding = MASKING.check(trial, test)
    if not finding.verdict.broken:
        return finding
    wrong = [each.labels[~mlm.labels(each.ids, each.labels)] for each in MASKING.sample(trial)]
    if len(strays := np.unique(np.concatenate(wrong))) == 1:
        return finding.plus(
            note=f"If {strays[0]} means unscored, declare ignore_label={strays[0]}."
        )
    return finding


@probe(mlm.specials, Masker)
def specials(trial: Trial[Masker]) -> Finding:
    def test(batch: Masked) -> Finding | None:
        touched = ~mlm.specials(batch.ids, batch.inputs, batch.labels, batch.ordinary)
        outcome = "was not spared: the input is {input}, and the label {label}"
        return failure(batch, touched & batch.real, f"the special token {{id}} {outcome}") or (
            failure(batch, touched, f"padding {outcome}")
        )

    require_labels_in_place(trial)
    finding = MASKING.check(trial, test)
    if not finding.verdict.broken or trial.subject.padding != "both":
        return finding
    broken_on_left = {not batch.real[:, 0].all() for batch in MASKING.sample(trial) if test(batch)}
    if broken_on_left == {True}:
        return finding.plus(note='If rows are never padded on the left, declare padding="right".')
    return finding


@probe(mlm.untouched, Masker)
def untouched(trial: Trial[Masker]) -> Finding:
    def test(batch: Masked) -> Finding | None:
        changed = ~mlm.untouched(batch.ids, batch.inputs, batch.labels) & batch.ordinary
        return failure(batch, changed, "the token {id} became {input}, but has no label")

    require_labels_in_place(trial)
    return MASKING.check(trial, test)
