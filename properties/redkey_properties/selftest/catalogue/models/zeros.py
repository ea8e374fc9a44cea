"""Models with weights that start at zero, which hide what lies behind them."""

from redkey_impl.models import Bert, Gpt
from redkey_properties.reference.models import as_subject
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.selftest.catalogue.models.kit import Masked, scaled, tiny
from redkey_properties.subjects.base import Subject


@honest
def projections_start_at_zero() -> Subject:
    """No layer adds anything yet, and the head gives only zeros."""
    model = scaled(tiny(Gpt, tied=False), "*.output.weight", 0)
    return as_subject(scaled(model, "lm.table", 0), generate=None)


@honest
def encoder_starts_at_zero() -> Subject:
    """No layer mixes its positions yet."""
    return as_subject(scaled(tiny(Bert), "*.attention.output.weight", 0))


@fault("causal.no_future")
def new_layer_has_no_mask() -> Subject:
    """The last layer reads the future, and its projection starts at zero."""
    model = tiny(Gpt, Masked(lambda query, key: key >= 0, "decoder.1.attention"))
    return as_subject(scaled(model, "decoder.1.attention.output.weight", 0))
