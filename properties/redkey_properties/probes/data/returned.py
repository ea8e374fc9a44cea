"""Reading what a data subject returned. Anything malformed ends the probe with one clear fail."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from redkey_impl.objectives import Flags, Ids
from redkey_properties.engine.findings import Stop, failed
from redkey_properties.engine.frameworks import to_numpy
from redkey_spec.evidence import Evidence, Rows
from redkey_spec.subjects.data import UNSCORED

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


def token_ids(
    value: Any, name: str, dimensions: int, vocab_size: int | None, ignore_label: int | None = None
) -> Ids:
    """Ids of the vocabulary. In labels, the subject's unscored label becomes ours."""
    ids = whole_numbers(value, name, dimensions)
    ignored = ids == ignore_label if ignore_label is not None else np.zeros(ids.shape, bool)
    stray = ((ids < 0) | (ids >= (vocab_size or np.inf))) & ~ignored
    if stray.any():
        *row, column = np.argwhere(stray)[0]
        token = ids[stray][0]
        message = f"There is {token} in the {name}, which is no id of the vocabulary."
        if ignore_label is not None and token < 0:
            message += f" If it means unscored, declare ignore_label={token}."
        malformed(message, excerpt({name: ids[tuple(row)]}, column))
    return ids if ignore_label in (None, UNSCORED) else np.where(ignored, UNSCORED, ids)


def same_shape(**arrays: Ids | Flags) -> None:
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        malformed(f"These should have one shape: {shapes}.")


def excerpt(rows: Mapping[str, ArrayLike], column: int | np.integer[Any] | None = None) -> Rows:
    """The rows, one above the other, around the column to look at."""
    arrays = {name: np.asarray(row) for name, row in rows.items()}
    width = max(map(len, arrays.values()))
    start = max(0, min(int(column or 0) - _SHOWN // 2, width - _SHOWN))
    if width > _SHOWN:
        arrays = {"position": np.arange(width)} | arrays
    shown = {name: row[start : start + _SHOWN].tolist() for name, row in arrays.items()}
    return Rows(shown, () if column is None else (int(column) - start,))


def first_difference(one: Ids | Sequence[int], other: Ids | Sequence[int]) -> int | None:
    shared = min(len(one), len(other))
    differ = np.flatnonzero(np.not_equal(one[:shared], other[:shared]))
    return int(differ[0]) if len(differ) else None if len(one) == len(other) else shared


def between(flags: Flags) -> Flags:
    """In each row, all from the first true flag to the last."""
    begun = np.logical_or.accumulate(flags, axis=1)
    return begun & np.logical_or.accumulate(flags[:, ::-1], axis=1)[:, ::-1]
