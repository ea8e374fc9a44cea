"""Reading two models' token tables side by side, for the rows that differ."""

from typing import Any

import numpy as np

from redkey_properties.engine.noise import rms
from redkey_properties.frameworks import to_numpy
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.zeros import weights_of
from redkey_spec.inputs import Floats, Ids

_SPARE = 1 / 64  # the share of further rows that a table may be padded with
_SAMPLE = 256  # rows, by which two tables are paired
_ALIKE = 0.3  # the typical gap of two tables that are one, which allows for 4 bits
_STANDS_OUT = 4  # times that typical gap
_CHUNK = 2**22  # entries that are compared at once


def odd_rows(model: Model, original: Model) -> Ids | None:
    """The ids whose rows differ more than the others, the oddest first. None if that is unknown.

    These are only suspects: a port may fold a scale into its table, or mend a row elsewhere.
    """
    ours, theirs = _tables(model), _tables(original)
    sample = np.linspace(0, model.vocab_size - 1, _SAMPLE).astype(np.int64)
    pairs = [
        (index, other, scale)
        for index, one in enumerate(ours)
        for other, two in enumerate(theirs)
        if (scale := _scale(one, two, sample))
    ]
    paired = (len({pair[side] for pair in pairs}) for side in (0, 1))
    if not pairs or tuple(paired) != (len(ours), len(theirs)):
        return None
    oddness = np.max([_oddness(ours[i], theirs[j], s, model.vocab_size) for i, j, s in pairs], 0)
    ranked = np.argsort(-oddness, kind="stable")
    return np.asarray(ranked[oddness[ranked] > _STANDS_OUT])


def _tables(model: Model) -> list[Any]:
    """The matrices that have a row for each token, which an untied head's has too."""
    weights = [model.token_table()] if model.token_table else weights_of(model).values()
    matrices = (weight for weight in weights if weight is not None and weight.ndim == 2)
    return [each for each in matrices if 0 <= len(each) / model.vocab_size - 1 <= _SPARE]


def _scale(one: Any, other: Any, sample: Ids) -> float:
    """The factor by which one table is the other; 0 if it is not."""
    if one.shape[1] != other.shape[1]:
        return 0
    ours, theirs = (to_numpy(table[sample]).astype(float) for table in (one, other))
    scale = float(np.nanmedian((ours * theirs).sum(axis=1) / ((ours**2).sum(axis=1) + 1e-300)))
    return scale if np.median(_gaps(scale * ours, theirs)) <= _ALIKE else 0


def _oddness(one: Any, other: Any, scale: float, rows: int) -> Floats:
    """[V], each row's gap over the typical one."""
    step = max(_CHUNK // one.shape[1], 1)
    chunks = (slice(start, min(start + step, rows)) for start in range(0, rows, step))
    gaps = np.concatenate([_gaps(scale * _floats(one[c]), _floats(other[c])) for c in chunks])
    return np.asarray(gaps / max(float(np.median(gaps)), float(np.finfo(np.float32).eps)))


def _floats(rows: Any) -> Floats:
    return to_numpy(rows).astype(np.float32, copy=False)


def _gaps(ours: Floats, theirs: Floats) -> Floats:
    gaps = rms(ours - theirs) / np.maximum(rms(ours), rms(theirs)).clip(1e-30)
    return np.where(np.isnan(gaps), np.inf, gaps)
