"""Making wide outputs narrow on their own device, so that a long row's are cheap to compare.

Sixteen columns become one, by weights of 1/4 and -1/4 that add up to 1, as their squares do. So
an offset that all columns share stays one, any other difference keeps its RMS, however few
columns it is in, and NaN stays NaN.
"""

from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_spec.inputs import Floats, Mask

_WIDEST = 4096  # columns that are left as they are
_CHUNK = 2**21  # entries that are folded at once on a processor, so that they stay in its cache


def folded(outputs: Any, banned: Mask, ban: Floats) -> Floats:
    """[B,T,D] of NumPy or torch -> a new [B,T,K]. A `banned` logit is 0 where it is below `ban`."""
    rows, length, width = outputs.shape
    on_a_processor = str(getattr(outputs, "device", "cpu")) == "cpu"
    step = max(_CHUNK * (1 if on_a_processor else 64) // width, 1)
    if rows * length <= step:
        return _narrow(outputs, banned, ban)
    if length <= step:
        chunks = (outputs[row : row + step // length] for row in range(0, rows, step // length))
        return np.concatenate([_narrow(chunk, banned, ban) for chunk in chunks])
    starts = range(0, length, step)
    return np.stack(
        [
            np.concatenate([_narrow(row[t : t + step], banned, ban) for t in starts])
            for row in outputs
        ]
    )


def untouched_by(banned: Mask) -> Mask:
    """[D] -> [K]: the folded columns that hold no banned logit."""
    return np.asarray(np.isfinite(_folded(np.where(banned, np.nan, 0), np)))


def _narrow(outputs: Any, banned: Mask, ban: Floats) -> Floats:
    xp = frameworks.namespace(outputs)
    outputs = frameworks.widened(outputs, copy=bool(banned.any()))
    if banned.any():
        columns = np.flatnonzero(banned).tolist()
        low = outputs[..., columns]
        outputs[..., columns] = xp.where(low <= frameworks.beside(ban, outputs), 0, low)
    return frameworks.to_numpy(_folded(outputs, xp))


def _folded(outputs: Any, xp: Any) -> Any:
    *leading, width = outputs.shape
    if width <= _WIDEST:
        return outputs
    whole = width // 16 * 16
    groups = outputs[..., :whole].reshape(*leading, 16, -1)
    # Subtracting first keeps a large offset from adding to the rounding.
    sums = (groups[..., :6, :] - groups[..., 6:12, :]).sum(-2) + groups[..., 12:, :].sum(-2)
    return _folded(xp.concatenate([sums / 4, outputs[..., whole:]], axis=-1), xp)
