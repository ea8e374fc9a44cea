"""What must hold of any model before its outputs can be evidence for anything else."""

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Floats, Forward, Mask, ModelInputs
from redkey_spec.relations import Different


@claim("output.shape", source="BERT, section 3; GPT, section 3.1; T5, section 2.1")
def shape(outputs: Floats, rows: int, length: int, width: int | None = None) -> bool:
    """There is one output vector for each input position, at every length up to the limit."""
    if outputs.ndim != 3 or not outputs.size:
        return False
    return outputs.shape == (rows, length, width or outputs.shape[2])


@claim(
    "output.finite",
    source="Transformer, section 3.2.1",
    rests_on=["output.shape"],
    variants={"banned_tokens": "Some logits are minus infinity whatever the input."},
)
def finite(outputs: Floats) -> Mask:
    """Outputs are finite numbers."""
    return np.asarray(np.isfinite(outputs).all(axis=-1))  # [B,T]


@claim("output.varies", source="Transformer, section 3.4", rests_on=["output.finite"])
def varies(forward: Forward, inputs: ModelInputs, others: ModelInputs) -> Different:
    """Outputs depend on the tokens."""
    return Different(
        forward(inputs), forward(inputs.changed(others, inputs.keep, inputs.source_keep))
    )
