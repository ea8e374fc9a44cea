"""Faults that wait for a text which no planned call has, so that only Hypothesis finds them."""

import numpy as np

from redkey_impl.objectives import Ids
from redkey_properties.reference.objectives import PAD, batcher, collate, mask, masker, ordinary
from redkey_properties.selftest.catalogue import fault
from redkey_properties.subjects.data import Masker, NextTokenBatcher
from redkey_spec.facts import UNSCORED


@fault("clm.shift")
def runs_taken_for_padding() -> NextTokenBatcher:
    """Six equal inputs in a row are taken for padding, and the last of them loses its label."""

    def collate_runs(rows: list[Ids]) -> tuple[Ids, Ids]:
        inputs, labels = collate(rows)
        run = np.all([inputs == np.roll(inputs, back, axis=1) for back in range(6)], axis=0)
        return inputs, np.where(run & (np.arange(inputs.shape[1]) >= 5), UNSCORED, labels)

    return batcher(collate_runs)


@fault("mlm.untouched")
def blank_rows_wiped() -> Masker:
    """A row of six or more tokens, but only one or two distinct ones, is overwritten as blank."""

    def mask_or_wipe(ids: Ids) -> tuple[Ids, Ids]:
        texts = (row[ordinary(row)] for row in ids)
        blank = np.array([[len(text) >= 6 and len({*text[:64].tolist()}) <= 2] for text in texts])
        inputs, labels = mask(ids)
        return np.where(blank & ordinary(ids), PAD, inputs), labels

    return masker(mask_or_wipe)
