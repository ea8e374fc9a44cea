"""Turning whatever a model returned into outputs[B,T,D], or saying why it can't be."""

from typing import Any

import numpy as np

from redkey_properties.engine import frameworks
from redkey_properties.engine.findings import Stop, failed
from redkey_spec.claims import output
from redkey_spec.inputs import Floats


def read_outputs(returned: Any, function: str, rows: int, length: int) -> Floats:
    returned = frameworks.unwrap(returned)
    wanted = f"[{rows}, {length}, D]"
    try:
        outputs = frameworks.to_numpy(returned)
    except (TypeError, ValueError, RuntimeError):
        outputs = np.array(None)
    if outputs.dtype.kind not in "fiu":
        got = "None" if returned is None else f"a {type(returned).__name__}"
        message = f"{function} returned {got}, not an array of numbers of shape {wanted}."
        raise Stop(failed(message, notes=[_advice(returned, (), rows, length)]))
    if not output.shape(outputs, rows, length):
        message = (
            f"{function} returned shape {list(outputs.shape)} for ids of shape "
            f"[{rows}, {length}]; expected {wanted}."
        )
        raise Stop(failed(message, notes=[_advice(returned, outputs.shape, rows, length)]))
    return outputs.astype(np.result_type(outputs.dtype, np.float32), copy=False)


def read_step(returned: Any, rows: int, length: int) -> tuple[Floats, Any]:
    """The outputs [B,T,D] for one chunk, and the state for the next."""
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        kind = type(returned).__name__
        raise Stop(failed(f"step returned a {kind}, not the pair (outputs, state)."))
    return read_outputs(returned[0], "step", rows, length), returned[1]


def join_steps(pieces: list[Floats]) -> Floats:
    if len({piece.shape[2] for piece in pieces}) > 1:
        raise Stop(failed("step's outputs change their width from one call to the next."))
    return np.concatenate(pieces, axis=1)


def _advice(returned: Any, shape: tuple[int, ...], rows: int, length: int) -> str:
    if isinstance(returned, tuple):
        return "Return the logits or hidden states themselves, such as model(ids)[0]."
    if len(shape) == 3 and shape[:2] == (length, rows) and rows != length:
        return "Likely cause: time comes first; put the batch first."
    if length > 1 and shape[:-1] in ((rows,), (rows, 1)):
        return "Return an output for every position, not only the last or a pooled one."
    return ""
