"""Pairs with columns for each side, stacked as TRL does: the chosen rows, then the rejected."""

from collections.abc import Iterator, Mapping

import numpy as np

from redkey_properties.batches.columns import SIDES, Columns
from redkey_properties.engine.judges import require
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids
from redkey_spec.relations import Exact
from redkey_spec.tokens import one_shape, whole_numbers

Arrays = Mapping[str, Ids]  # by part
Rows = Mapping[str, list[Ids]]


def stacked(found: Columns, arrays: Arrays, widths: Arrays, ignore_label: int) -> Columns:
    """`arrays` are its columns as rectangles, and `widths` the lengths of their rows."""
    require(_well_formed(arrays, widths))
    rows = {
        part: [row[:width] for row, width in zip(arrays[part], widths[part], strict=True)]
        for part in arrays
    }
    chosen, rejected = (_side(rows, side, ignore_label) for side in SIDES)
    require(Exact(chosen.keys() == rejected.keys(), "Only one side of the pairs has labels"))
    return Columns({part: chosen[part] + rejected[part] for part in chosen}, found.names)


def _well_formed(arrays: Arrays, widths: Arrays) -> Iterator[Exact]:
    for part, array in arrays.items():
        yield Exact(isinstance(array, np.ndarray), f"The {part} should be rows of numbers")
        yield whole_numbers(array.astype(int) if part.endswith("mask") else array, part, 2)
    counts = ", ".join(f"{part} {len(array):,}" for part, array in arrays.items())
    alike = len({len(array) for array in arrays.values()}) == 1
    yield Exact(alike, f"These should have one number of rows: {counts}")
    for part in arrays:
        if part != (ids := f"{part.partition('_')[0]}_inputs") and ids in arrays:
            yield one_shape(**{ids: arrays[ids], part: arrays[part]})
            alike = np.array_equal(widths[ids], widths[part])
            yield Exact(alike, f"Each row of {part} should be as long as that of {ids}")


def _side(rows: Rows, side: str, ignore_label: int) -> dict[str, list[Ids]]:
    """Beside labels, or without a prompt's column, a side's ids hold the prompt too."""
    ids, labels = rows.get(f"{side}_inputs"), rows.get(f"{side}_labels")
    if ids is not None and (labels is not None or "prompt_inputs" not in rows):
        parts = {"inputs": ids, "labels": labels, "attention_mask": rows.get(f"{side}_mask")}
        return {part: values for part, values in parts.items() if values is not None}
    if ids is None:  # an encoder-decoder's reply is its labels
        replies = [row[(row != ignore_label) & (row != UNSCORED)] for row in labels or ()]
    else:
        replies = _unpadded(rows, side)
    texts = list(zip(_unpadded(rows, "prompt"), replies, strict=True))
    return {
        "inputs": [np.concatenate(text) for text in texts],
        "completion_mask": [np.repeat([0, 1], [*map(len, text)]) for text in texts],
    }


def _unpadded(rows: Rows, side: str) -> list[Ids]:
    ids, masks = rows[f"{side}_inputs"], rows.get(f"{side}_mask")
    return ids if masks is None else [row[mask != 0] for row, mask in zip(ids, masks, strict=True)]
