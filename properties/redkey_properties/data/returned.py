"""Reading what a data subject returned. Anything malformed ends the probe with one clear fail."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from redkey_properties.engine.findings import Finding, Stop, failed
from redkey_properties.frameworks import to_numpy
from redkey_spec.evidence import Evidence, Rows
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import Clauses
from redkey_spec.tokens import in_vocabulary

_SHOWN = 14  # columns of a counterexample


def malformed(message: str, *evidence: Evidence) -> NoReturn:
    raise Stop(failed(message, *evidence))


def parts(value: Any, *names: str, optional: int = 0) -> list[Any]:
    """The items of a returned tuple, of which the last few may be left out."""
    if isinstance(value, Mapping) and {"input_ids", "labels"} <= value.keys():
        keys = ("input_ids", "labels", "decoder_input_ids")[: len(names)]
        value = [value[key] for key in keys if key in value]
    if not isinstance(value, tuple | list) or not 0 <= len(names) - len(value) <= optional:
        wanted = ", ".join(names[: len(names) - optional])
        malformed(f"It should return ({wanted}), but returned {brief(value)}.")
    return list(value)


def brief(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)} items"
    return f"{value!r:.60}"


def whole_numbers(value: Any, name: str, dimensions: int) -> Ids:
    try:
        array = to_numpy(value)
    except (TypeError, ValueError, RuntimeError):
        malformed(f"The {name} should be an array, but its rows differ in length or kind.")
    if array.ndim != dimensions:
        wanted = ("one number", "one row", "a batch of rows")[dimensions]
        malformed(f"The {name} should be {wanted}, not {brief(array if array.ndim else value)}.")
    if array.size and array.dtype.kind not in "iu":
        malformed(f"The {name} should be whole numbers, not {array.dtype}.")
    return array.astype(np.int64, copy=False)


def require_ids(
    ids: Ids, name: str, vocab_size: int | None, ignore_label: int | None = None
) -> None:
    stray = ~in_vocabulary(ids, vocab_size, ignore_label)
    if stray.any():
        *row, column = np.argwhere(stray)[0]
        token = ids[stray][0]
        message = f"There is {token} in the {name}, which is no id of the vocabulary."
        if ignore_label is not None and token < 0:
            message += f" If it means unscored, declare ignore_label={token}."
        malformed(message, excerpt({name: ids[tuple(row)]}, column))


def reject(
    ids: Mapping[str, Ids],
    labels: Mapping[str, Ids],
    vocab_size: int | None,
    ignore_label: int | None,
) -> NoReturn:
    """Say why the rule of an `output` claim does not hold: a stray id, or else the shapes."""
    for name, array in ids.items():
        require_ids(array, name, vocab_size)
    for name, array in labels.items():
        require_ids(array, name, vocab_size, ignore_label)
    differ_in_shape(**ids, **labels)


def with_unscored(labels: Ids, ignore_label: int) -> Ids:
    """The subject's unscored label becomes ours."""
    return (
        labels if ignore_label == UNSCORED else np.where(labels == ignore_label, UNSCORED, labels)
    )


def same_shape(**arrays: Ids | Mask) -> None:
    if len({array.shape for array in arrays.values()}) > 1:
        differ_in_shape(**arrays)


def differ_in_shape(**arrays: Ids | Mask) -> NoReturn:
    shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
    malformed(f"These should have one shape: {shapes}.")


def first_broken(clauses: Clauses, rows: Mapping[str, ArrayLike]) -> Finding | None:
    """The first clause of a rule that does not hold, shown on these rows."""
    for says, holds in clauses:
        if isinstance(holds, np.ndarray):
            if not holds.all():
                column = int(holds.argmin())
                return failed(f"{says}: see position {column}.", excerpt(rows, column))
        elif not holds:
            return failed(f"{says}.", excerpt(rows))
    return None


def excerpt(
    rows: Mapping[str, ArrayLike], column: int | np.integer[Any] | None = None, offset: int = 0
) -> Rows:
    """The rows, one above the other, around the column to look at. They begin at `offset`."""
    arrays = {name: np.asarray(row) for name, row in rows.items()}
    width = max(map(len, arrays.values()))
    start = max(0, min(int(column or 0) - _SHOWN // 2, width - _SHOWN))
    if width > _SHOWN:
        arrays = {"position": offset + np.arange(width)} | arrays
    shown = {name: row[start : start + _SHOWN].tolist() for name, row in arrays.items()}
    return Rows(shown, () if column is None else (int(column) - start,))


def between(flags: Mask) -> Mask:
    """In each row, all from the first true flag to the last."""
    begun = np.logical_or.accumulate(flags, axis=1)
    return begun & np.logical_or.accumulate(flags[:, ::-1], axis=1)[:, ::-1]
