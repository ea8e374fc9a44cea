"""Turning whatever a model returned into outputs [B,T,D], or saying why it can't be."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.judges import require
from redkey_spec.claims import output
from redkey_spec.inputs import Floats


def as_array(returned: Any, names: Sequence[str] = frameworks.OUTPUTS) -> Any:
    """An array of at least float32's precision, or else words for what it is."""
    returned = frameworks.unwrap(returned, names)
    try:
        outputs = frameworks.to_numpy(returned)
    except (TypeError, ValueError, RuntimeError):
        outputs = np.array(None)
    if outputs.dtype.kind not in "fiu":
        return "None" if returned is None else f"a {type(returned).__name__}"
    return frameworks.widened(outputs)


def read_outputs(returned: Any, function: str, rows: int, length: int) -> Floats:
    return frameworks.to_numpy(frameworks.widened(in_place(returned, function, rows, length)))


def in_place(returned: Any, function: str, rows: int, length: int, width: int | None = None) -> Any:
    """The subject's own array if it is NumPy's or torch's. It may write to that again."""
    outputs = frameworks.unwrap(returned)
    is_array = type(outputs) is np.ndarray and outputs.dtype.kind == "f"
    outputs = outputs if is_array or frameworks.is_tensor(outputs) else as_array(returned)
    try:
        require(output.shape(function, outputs, rows, length, width))
    except Stop as stop:
        raise Stop(stop.finding.plus(note=_advice(returned, outputs, rows, length))) from None
    return outputs


def at_each_slot(returned: Any, rows: int, length: int) -> Any:
    """A pooled model's answers, as if each slot had its row's: the same code then serves it."""
    answers = frameworks.unwrap(returned, frameworks.ANSWERS)
    answers = answers if frameworks.is_tensor(answers) else as_array(answers, frameworks.ANSWERS)
    require(output.one_for_each_row("forward", answers, rows))
    answers = answers.reshape(rows, 1, -1)
    return frameworks.namespace(answers).broadcast_to(answers, (rows, length, answers.shape[2]))


def _advice(returned: Any, outputs: Any, rows: int, length: int) -> str:
    shape = tuple(getattr(outputs, "shape", ()))
    if isinstance(returned, tuple):
        return "Return the logits or hidden states themselves, such as model(ids)[0]."
    if len(shape) == 3 and shape[:2] == (length, rows) and rows != length:
        return "Time comes first; put the batch first."
    if length > 1 and shape[:-1] in ((rows,), (rows, 1)):
        return "Return an output for every position, or check it as a `Pooled`."
    return ""
