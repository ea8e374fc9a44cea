"""Ports: the reference behind a loader, with the diagnosis's own causes planted in it."""

from dataclasses import replace
from typing import Any

import numpy as np

from redkey_impl import checkpoints
from redkey_impl.arrays import Array
from redkey_impl.models import AnyModel
from redkey_impl.ops import Ops
from redkey_properties.catalogue import fault, honest
from redkey_properties.ports.causes import Suspect, altered, attention, norms, positions, wiring
from redkey_properties.reference import as_subject
from redkey_properties.rounding import Bfloat16
from redkey_spec.port_subject import Port
from redkey_spec.subject import Subject


def planted(family: str, *faults: Suspect, ops: Ops | None = None, **facts: Any) -> Port:
    def load(folder: str) -> Subject:
        model: AnyModel = replace(checkpoints.load(folder), ops=ops or Ops())
        return as_subject(altered(model, faults))

    return Port(load, family=family, **facts)


@honest
def plain_port() -> Subject:
    """A port of T5 that is right."""
    return planted("t5")


@honest
def port_in_bfloat16() -> Subject:
    """A port of GPT-2 that rounds every result to bfloat16."""
    return planted("gpt2", ops=Bfloat16(), precision="bfloat16")


@honest
def port_with_the_original_mask() -> Subject:
    """A port of BERT that adds -10,000 to hidden scores, as the released code does."""
    return planted("bert", attention.mask_added(-1e4))


@fault("numerics.values")
def port_with_tanh_gelu() -> Subject:
    """A port of BERT has the tanh approximation in place of the exact GELU."""
    return planted("bert", wiring.activation(("gelu", "gelu_tanh")))


@fault("numerics.values")
def port_with_one_default_epsilon() -> Subject:
    """A port of BERT leaves the feed-forward norms at torch's default epsilon."""
    return planted("bert", norms.epsilon(1e-5, r"feed_forward\.norm"))


@fault("numerics.values")
def port_with_unbiased_variance() -> Subject:
    """A port of GPT-2 takes the norm's variance with torch's default correction."""
    return planted("gpt2", norms.unbiased_variance())


@fault("numerics.values")
def port_scaled_by_width() -> Subject:
    """A port of GPT-2 divides the scores by the root of the width, not of the head width."""
    return planted("gpt2", attention.scale_rule(("1/sqrt(head width)", "1/sqrt(width)")))


@fault("numerics.values")
def port_with_a_transposed_matrix() -> Subject:
    """A port of GPT-2 reads attention's output projection as [out, in]."""
    return planted("gpt2", wiring.transposed(part="output"))


@fault("numerics.values")
def port_without_the_position_offset() -> Subject:
    """A port of RoBERTa counts positions from row 0 of the table, not row 2."""
    return planted("roberta", positions.position_offset((-2, "clip")))


@fault("numerics.values")
def port_with_two_way_buckets() -> Subject:
    """A port of T5 gives its decoder the encoder's bucket rule."""
    return planted("t5", positions.bucket_direction("encoder"))


@fault("numerics.values")
def port_with_halved_weights() -> Subject:
    """A port of GPT-2 computes in float32, but its converter rounds the matrices to bfloat16."""
    return planted("gpt2", wiring.rounded_weights(("bfloat16", 2)))


@fault("numerics.options")
def port_that_always_ties() -> Subject:
    """A port of GPT-2 uses the token table as its head, even if the checkpoint has another."""
    return planted("gpt2", wiring.tied_head())


class _UnshiftedSoftmax(Ops):
    def softmax(self, name: str, x: Array) -> Array:
        powers = np.exp(x.astype(np.float64))
        return (powers / powers.sum(axis=-1, keepdims=True)).astype(x.dtype)


@fault("numerics.extremes")
def port_with_an_unshifted_softmax() -> Subject:
    """A port of GPT-2 trusts float64 to hold the exponential of any score."""
    return planted("gpt2", ops=_UnshiftedSoftmax())


class _CappedScores(Ops):
    def scores(self, name: str, queries: Array, keys: Array, bias: Array | None) -> Array:
        return 50 * np.tanh(super().scores(name, queries, keys, bias) / 50)


@fault("numerics.values")
def port_with_capped_scores() -> Subject:
    """A port of T5 soft-caps its attention scores, which is no cause that the diagnosis knows."""
    return planted("t5", ops=_CappedScores())
