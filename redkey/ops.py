"""The reference's operations, for `Operation(against=)`. They take NumPy, torch or JAX arrays."""

from redkey_properties.reference.plain import (
    cross_entropy,
    gelu,
    gelu_tanh,
    layer_norm,
    linear,
    log_softmax,
    relu,
    rms_norm,
    rotate,
    silu,
    soft_cap,
    softmax,
)

__all__ = [
    "cross_entropy",
    "gelu",
    "gelu_tanh",
    "layer_norm",
    "linear",
    "log_softmax",
    "relu",
    "rms_norm",
    "rotate",
    "silu",
    "soft_cap",
    "softmax",
]
