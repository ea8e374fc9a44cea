"""Finding the rows that a batcher has flattened or packed, to judge each as if it stood alone."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from redkey_impl.objectives.next_token import pad
from redkey_properties.subjects.data import NextTokenBatcher
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask


@dataclass(frozen=True)
class PackedRows:
    """A batch whose lines are read as one, so a row may go on in the next."""

    subject: NextTokenBatcher
    inputs: Ids  # [B,T]
    labels: Ids  # [B,T]
    rows: list[Ids]  # in the order in which they stand
    places: Ids  # [rows], of each one's first token

    @classmethod
    def find(
        cls, subject: NextTokenBatcher, rows: list[Ids], inputs: Ids, labels: Ids
    ) -> Self | None:
        """None unless every row stands whole, with only special tokens between them.

        One row may open another, so the first EOS tells. That may be among the labels alone. If
        they are wrong, a row seems to end too soon, so then the last EOS is tried.
        """
        found = (cls._find(subject, rows, inputs, labels, longer) for longer in (-1, 1))
        return next(filter(None, found), None)

    @classmethod
    def _find(
        cls, subject: NextTokenBatcher, rows: list[Ids], inputs: Ids, labels: Ids, longer: int
    ) -> Self | None:
        line, targets = np.append(inputs, subject.pad_id), labels.ravel()
        waiting = defaultdict(list)
        for row in rows:
            waiting[row[0]].append(row)

        def fit(row: Ids, place: int) -> tuple[bool, bool, int]:
            end = place + len(row) - 1
            whole = np.array_equal(line[place:end], row[:-1])
            ends = [line[end], targets[end - 1]] if whole else []
            ended = subject.eos_id in ends[: 1 + subject.shifts]
            return whole, ended, len(row) * (longer if ended else 1)

        found, places, free = [], [], 0
        for place in np.flatnonzero(~np.isin(line, list(subject.reserved_ids))).tolist():
            if place < free:
                continue
            fits = [fit(row, place) for row in waiting[line[place]]]
            if not fits or not max(fits)[0]:
                return None
            found.append(waiting[line[place]].pop(fits.index(max(fits))))
            places.append(place)
            free = place + len(found[-1]) - 1
        if len(found) < len(rows):
            return None
        return cls(subject, inputs, labels, found, np.array(places))

    @cached_property
    def begins(self) -> Ids:
        """Where each row begins, with its start token if it has one."""
        subject, first = self.subject, self.places[0]
        padded = self.inputs.flat[first - 1] == subject.pad_id and subject.bos_id != subject.pad_id
        return self.places - int(first > 0 and not padded)

    @cached_property
    def ends(self) -> Ids:
        """Just after each row's last input, which is its EOS unless that was left out."""
        subject, inputs, labels = self.subject, self.inputs.ravel(), self.labels.ravel()
        following = np.r_[self.begins[1:], inputs.size]
        last = np.minimum(self.places + [len(row) for row in self.rows], following) - 1
        # Where the pad is EOS too, one that predicts nothing and that no row follows is padding.
        joined = (last + 1 == following) & (following % self.inputs.shape[1] > 0)
        idle = subject.shifts & (labels[last] == UNSCORED) & ~joined
        padding = (inputs[last] == subject.pad_id) & (idle | (subject.pad_id != subject.eos_id))
        return np.asarray(last + 1 - padding)

    @property
    def real(self) -> Mask:
        slots = np.arange(self.inputs.size).reshape(self.inputs.shape)
        own = (np.searchsorted(self.begins, slots, side="right") - 1).clip(0)
        return np.asarray((slots >= self.begins[own]) & (slots < self.ends[own]))

    def apart(self) -> tuple[Ids, Ids]:
        """The inputs and the labels, with a line for each row and the padding that follows it."""
        inputs, labels = self.inputs.ravel(), self.labels.flatten()
        if self.subject.shifts:
            # In plain concatenation EOS predicts the next row. `packed.labels` says if it may.
            edges = self.begins[1:][self.begins[1:] == self.ends[:-1]]
            crosses = (labels[edges - 1] == inputs[edges]) & (
                inputs[edges - 1] == self.subject.eos_id
            )
            labels[edges[crosses] - 1] = UNSCORED
        cuts = self.begins[1:]
        pad_id = self.subject.pad_id
        return pad(np.split(inputs, cuts), pad_id), pad(np.split(labels, cuts), UNSCORED)
