"""A model's inputs, as evidence."""

import numpy as np

from redkey_spec.evidence import Rows
from redkey_spec.inputs import Ids, Mask, ModelInputs


def show(
    inputs: ModelInputs,
    changed: ModelInputs | None = None,
    marked: tuple[int, ...] = (),
    about: int = 0,
) -> Rows:
    """Four rows, `about` among them, with `_` for padding, and what changed."""
    other = changed or inputs
    shown: dict[str, list[int | float | str]] = {}
    for row in (0, 1, 2, max(about, 3))[: len(inputs.ids)]:
        index = f"[{row}]" if len(inputs.ids) > 1 else ""
        for name, before, after, keep in (
            ("source", inputs.source[row], other.source[row], inputs.source_keep[row]),
            ("ids", inputs.ids[row], other.ids[row], inputs.keep[row]),
        ):
            if before.size:
                shown[f"{name}{index}"] = _cells(before, keep, after != before)
            if (after != before).any():
                shown[f"{name}{index} changed"] = _cells(after, keep, after != before)
        if inputs.documents[row].any():
            shown[f"documents{index}"] = inputs.documents[row].tolist()
    if inputs.prefix:
        shown["two-way prefix"] = ["+"] * inputs.prefix
    if changed and not marked:
        in_ids = (changed.ids != inputs.ids).any(axis=0)
        in_source = (changed.source != inputs.source).any(axis=0)
        marked = tuple(np.flatnonzero(in_ids if in_ids.any() else in_source).tolist())
    return Rows(shown, marked)


def _cells(ids: Ids, keep: Mask, changed: Mask) -> list[int | float | str]:
    return [
        token if real else f"_{token}" if matters else "_"
        for token, real, matters in zip(ids.tolist(), keep, changed, strict=True)
    ]
