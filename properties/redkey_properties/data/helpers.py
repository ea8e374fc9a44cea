"""Small bridges from data code as it is often written to the functions that subjects take."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from redkey_impl.objectives import Ids
from redkey_properties.frameworks import to_numpy
from redkey_properties.subjects.data import MaskAdapter
from redkey_spec.facts import UNSCORED


@dataclass(frozen=True, eq=False)
class _RowByRow(MaskAdapter):
    mask_row: Callable[[list[int]], Any]

    def __call__(self, ids: Any, keep: Any) -> tuple[Ids, Ids]:
        inputs, real = to_numpy(ids), to_numpy(keep)
        labels = np.full(inputs.shape, self.ignore_label)
        for row_inputs, row_labels, row_real in zip(inputs, labels, real, strict=True):
            masked, *rest = self.mask_row(row_inputs[row_real].tolist())
            if len(rest) == 2:
                rest = [labels_from_positions(len(masked), rest[0], rest[1], self.ignore_label)]
            row_inputs[row_real], row_labels[row_real] = to_numpy(masked), to_numpy(rest[0])
        return inputs, labels


def row_by_row(
    mask_row: Callable[[list[int]], Any], ignore_label: int = UNSCORED
) -> Callable[[Any, Any], tuple[Ids, Ids]]:
    """A `Masker`'s function, from one that takes one row's ids as a list, without padding.

    `mask_row` returns `(inputs, labels)`, or `(inputs, positions, ids)` as BERT's own code does.
    The labels that it leaves out are `ignore_label`; in a `Masker`, the one that is declared there.
    """
    return _RowByRow(mask_row, ignore_label=ignore_label)


def labels_from_positions(
    length: int, positions: Iterable[int], ids: Iterable[int], ignore_label: int = UNSCORED
) -> Ids:
    """One row of labels, from the selected positions and the ids that stood there."""
    labels = np.full(length, ignore_label)
    for position, token in zip(positions, ids, strict=True):
        labels[int(position)] = int(token)
    return labels
