"""The reference's tuned operations and their written gradients, against its plain equations."""

from redkey_impl.training.gradients import traced_loss
from redkey_impl.training.traced_ops import TracedOps
from redkey_properties.reference import plain
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.operation import Operation


def reference_operations() -> list[Subject]:
    return [reference_loss(), reference_norm()]


def reference_norm() -> Operation:
    return Operation(
        lambda x, gain, bias: TracedOps().layer_norm("", x, gain, bias, 1e-5),
        against=plain.layer_norm,
        shapes={"x": "rows width", "gain": "width", "bias": "width"},
        gradients=True,
        name="reference layer norm",
    )


def reference_loss() -> Operation:
    return Operation(
        traced_loss,
        against=plain.cross_entropy,
        shapes={"logits": "rows length vocab", "labels": "rows length < vocab"},
        sizes={"vocab": [2, 50, 257], "length": [1, 6]},
        gradients=True,
        name="reference fused loss",
    )
