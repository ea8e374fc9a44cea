"""Handing arrays over in a number format, and telling which one a subject has."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from redkey_properties.engine.findings import Stop
from redkey_properties.frameworks import hand_over, import_optional
from redkey_properties.frameworks.products import products_during
from redkey_properties.subjects.base import Implied
from redkey_spec.inputs import Floats

_FEWEST_MANTISSAS = 32  # fewer distinct values may fit a short format by design, as in a table


def in_format(array: Floats, precision: str, arrays: str, device: Any = None) -> Any:
    """For `trial.call`. NumPy has no bfloat16, so there its values come in float32.

    They do for a precision that is only implied too: it is autocast's or TF32's, which take that.
    """
    precision = "float32" if isinstance(precision, Implied) else precision
    if precision != "bfloat16" or arrays == "numpy":
        return array.astype(precision if precision.startswith("float") else np.float32)
    tensor = hand_over(array.astype(np.float32), arrays, device)
    if arrays == "torch":
        return tensor.bfloat16()
    return tensor.astype(import_optional("jax.numpy", "jax").bfloat16)


def as_it_runs(precision: str, call: Callable[[], object]) -> str:
    """The declared precision, or else the one in which this call really multiplies."""
    if isinstance(precision, Implied):
        with suppress(Stop):  # which the claims will meet again
            return Implied(products_during(call).setting)
    return precision


def precision_of(dtype: str, outputs: Floats) -> str:
    """The output's dtype, or the shorter one that it was evidently widened from."""
    mantissas = np.unique(np.frexp(outputs)[0])
    if len(mantissas) > _FEWEST_MANTISSAS and (outputs % 1).any():
        for name, bits in (("bfloat16", 8), ("float16", 11)):
            if not (mantissas * 2**bits % 1).any():
                return name
    return dtype if dtype in ("float64", "float16", "bfloat16") else "float32"
