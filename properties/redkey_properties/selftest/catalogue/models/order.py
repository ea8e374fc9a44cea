"""Models that are blind to order, to the positions given, or to segments."""

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import T5, Bart, Bert, Gpt
from redkey_impl.weights import round_to_bfloat16
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.designs import Rotary, UnpositionedGpt, rotate
from redkey_properties.selftest.catalogue.models.kit import LONG, scaled, tiny, to_subject
from redkey_properties.subjects.base import Subject


@fault("positions.order")
def encoder_without_positions() -> Subject:
    """BERT's position vectors are never added."""
    return to_subject(scaled(tiny(Bert), "*.positions", 0))


@fault("positions.order")
def decoder_without_positions() -> Subject:
    """A decoder of one layer has no positions, so its past is a bag of words."""
    return to_subject(scaled(tiny(Gpt, layers=1), "*.positions", 0))


@fault("positions.order")
def encoder_without_relative_bias() -> Subject:
    """T5's encoder lost its relative bias, though its decoder has one."""
    return to_subject(scaled(tiny(T5), "encoder.relative_bias", 0))


@fault("positions.order")
def source_order_unseen() -> Subject:
    """BART adds positions to the target alone, and has no `encode` to show it."""
    return to_subject(scaled(tiny(Bart), "encoder.positions", 0), encode=None)


@fault("positions.order")
def rotary_along_the_heads() -> Subject:
    """Rotary angles follow the axis of the heads, so a query's turn and a key's cancel out."""

    class WrongAxis(Rotary, Bert):
        def turn(self, heads: Array, positions: Ids) -> Array:
            return rotate(heads.swapaxes(1, 2), np.arange(heads.shape[1])[None]).swapaxes(1, 2)

    return to_subject(tiny(WrongAxis))


@fault("positions.order")
def positions_clamped_at_128() -> Subject:
    """Every token from the 128th on has the same position."""

    class Clamped(Bert):
        def position_vectors(self, stack: str, positions: Ids) -> Array:
            return super().position_vectors(stack, np.minimum(positions, 127))

    return to_subject(tiny(Clamped, max_length=LONG))


@fault("positions.given")
def given_positions_ignored() -> Subject:
    """`positions` is accepted, and the model counts for itself."""
    model = tiny(Gpt)
    return to_subject(
        model, forward=lambda ids, keep=None, positions=None: model.forward(ids, keep)
    )


@fault("segments.matter")
def segments_fixed_at_zero() -> Subject:
    """Both halves of a pair are embedded as the first."""
    model = tiny(Bert)
    return to_subject(model, forward=lambda ids, keep=None, segments=None: model.forward(ids, keep))


@fault("segments.matter", "padding")  # so a padded row differs from itself alone
def segments_lost_with_padding() -> Subject:
    """The path for padded batches does not pass `segments` on."""
    model = tiny(Bert)

    def forward(ids: Ids, keep: Mask, segments: Ids) -> Array:
        return model.forward(ids, segments=segments) if keep.all() else model.forward(ids, keep)

    return to_subject(model, forward=forward)


@fault("positions.order")
def rotary_positions_in_bfloat16() -> Subject:
    """Positions are cast to the model's dtype, in which those past 256 round together."""

    class Coarse(Rotary, Bert):
        def turn(self, heads: Array, positions: Ids) -> Array:
            return rotate(heads, round_to_bfloat16(positions * 1.0))

    return to_subject(tiny(Coarse, max_length=300))


@fault("positions.given")
def no_positions_at_all() -> Subject:
    """`positions` is accepted by a decoder that has none, and tells order by its mask alone."""
    return to_subject(tiny(UnpositionedGpt))
