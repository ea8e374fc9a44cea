"""What must hold of any model before its outputs can be evidence for anything else."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Floats, Forward, Mask, ModelInputs
from redkey_spec.relations import Different, Exact


@claim(
    "output.shape",
    source="BERT, section 3; GPT, section 3.1; T5, section 2.1",
    as_declared=lambda model: {"input position": "row"} if model.IS_POOLED else {},
)
def shape(function: str, outputs: Any, rows: int, length: int, width: int | None = None) -> Exact:
    """There is one output vector for each input position, at every length up to the limit."""
    found: tuple[int, ...] = tuple(getattr(outputs, "shape", ()))
    holds = len(found) == 3 and found == (rows, length, width or found[-1]) and all(found)
    what = f"shape {list(found)}" if found else f"{outputs}, not an array of numbers,"
    return Exact(
        holds,
        f"`{function}` returned {what} for ids of shape [{rows}, {length}]; "
        f"expected [{rows}, {length}, {width or 'D'}]",
    )


@shape.clause
def one_for_each_row(function: str, answers: Any, rows: int) -> Exact:
    found: tuple[int, ...] = tuple(getattr(answers, "shape", ()))
    what = f"shape {list(found)}" if found else f"{answers}, not an array of numbers,"
    return Exact(
        len(found) in (1, 2) and found[0] == rows and all(found),
        f"`{function}` returned {what} for {rows} row{'s' * (rows > 1)}; "
        f"expected [{rows}, D] or [{rows}]",
    )


@claim(
    "output.finite",
    source="Transformer, section 3.2.1",
    rests_on=["output.shape"],
    variants={"banned_tokens": "Some logits are minus infinity whatever the input."},
)
def finite(outputs: Floats, banned: Mask) -> Iterator[Exact]:
    """Outputs are finite numbers.

    `banned` [D] marks the logits that were minus infinity on the first input.
    """
    yield Exact(all_finite(outputs, banned), "there is NaN or infinity")
    complaint = "a logit is not minus infinity, as it is on other inputs"
    yield Exact(np.isneginf(outputs[..., banned]).all(axis=-1), complaint)


def all_finite(outputs: Floats, banned: Mask) -> Mask:
    """[B,T,D] -> [B,T]"""
    finite = np.isfinite(outputs)
    finite[..., banned] |= np.isneginf(outputs[..., banned])
    return np.asarray(finite.all(axis=-1))


@claim("output.varies", source="Transformer, section 3.4", rests_on=["output.finite"])
def varies(forward: Forward, inputs: ModelInputs, others: ModelInputs) -> Different:
    """Outputs depend on the tokens."""
    changed = inputs.changed(others, inputs.keep, inputs.source_keep)
    return Different(forward(inputs), forward(changed), "Changing every token changed no output.")
