"""Honest models: every family, and the designs that came after them."""

from redkey_impl.arrays import Array
from redkey_impl.models import Bert, Context, Gpt, tiny_model
from redkey_properties.reference.features import packed_forward
from redkey_properties.reference.models import TINY_MASK_ID, as_subject
from redkey_properties.selftest.catalogue import Specimen, add, honest
from redkey_properties.selftest.catalogue.models.designs import (
    WINDOW,
    Alibi,
    Experts,
    RollingCache,
    RotaryBert,
    RotaryGpt,
    UnpositionedGpt,
    chunked_forward,
    prefix_lm,
    running_forward,
)
from redkey_properties.selftest.catalogue.models.kit import (
    LONG,
    Masked,
    delayed,
    tiny,
    to_subject,
    with_forward,
    with_mixing,
)
from redkey_properties.subjects.base import Subject
from redkey_spec.configs.presets import FAMILIES


def _add_family(family: str) -> None:
    def build() -> Subject:
        model = tiny_model(family)
        return as_subject(model, mask_id=TINY_MASK_ID if isinstance(model, Bert) else None)

    add(Specimen(f"plain_{family.replace('-', '_')}", f"The reference {family}.", build))


for _family in FAMILIES:
    _add_family(_family)


@honest
def rotary_positions() -> Subject:
    """Queries and keys are turned by their position, so only distances count."""
    return to_subject(tiny(RotaryGpt))


@honest
def alibi() -> Subject:
    """Scores fall linearly with distance, and far tokens count for very little."""
    return to_subject(tiny(Alibi, max_length=LONG), padding="left")


@honest
def order_from_the_triangle_alone() -> Subject:
    """A decoder of two layers has no positions, and still knows the order."""
    model = tiny(UnpositionedGpt)
    return with_forward(model, lambda ids, keep=None: model.forward(ids, keep))


@honest
def grouped_queries() -> Subject:
    """Two heads of queries share each head of keys and values."""

    class Grouped(Gpt):
        def project(self, name: str, x: Array, context: Context) -> Array:
            heads = super().project(name, x, context)
            return heads if name.endswith("query") else heads[:, ::2].repeat(2, axis=1)

    return to_subject(tiny(Grouped))


@honest
def token_routed_experts() -> Subject:
    """An expert's product has a shape, and so a rounding, that depends on every other token."""

    class Routed(Experts, Gpt):
        pass

    return to_subject(tiny(Routed))


@honest
def sliding_window_with_rolling_cache() -> Subject:
    """Each layer reads 8 tokens, and the cache holds no more."""
    return to_subject(tiny(RollingCache), window=WINDOW, padding="left")


@honest
def two_way_window() -> Subject:
    """An encoder reads 7 tokens on either side in each layer."""
    return to_subject(
        tiny(Bert, Masked(lambda query, key: abs(query - key) < WINDOW)), window=WINDOW
    )


@honest
def local_and_global_layers() -> Subject:
    """One layer has a window and the other has none, so none is declared."""
    mask = Masked(lambda query, key: (key <= query) & (query - key < WINDOW), "*.0.attention")
    return to_subject(tiny(Gpt, mask), padding="left")


@honest
def two_way_prefix() -> Subject:
    """A prefix language model."""
    return prefix_lm(lambda prefix: prefix)


@honest
def packed_decoder() -> Subject:
    """A decoder whose rows hold several documents."""
    model = tiny(Gpt)
    return to_subject(model, forward=packed_forward(model))


@honest
def packed_encoder() -> Subject:
    """An encoder whose rows hold several documents."""
    model = tiny(Bert)
    return to_subject(model, forward=packed_forward(model))


@honest
def causal_convolution() -> Subject:
    """A convolution of width 3 looks back only, and padding is zeroed before it."""
    return with_mixing(tiny(Gpt), lambda x: 0.5 * delayed(x, 1) + 0.25 * delayed(x, 2))


@honest
def one_layer_without_a_head() -> Subject:
    """A single layer returns hidden states, so nothing reaches a position by a second route."""
    return to_subject(tiny(Gpt, layers=1, task="embed"))


@honest
def chunked_decoder() -> Subject:
    """Attention stays within declared blocks of 8."""
    model = tiny(Gpt)
    return with_forward(model, chunked_forward(model, 8), chunk=8)


@honest
def chunked_encoder() -> Subject:
    """Attention stays within declared blocks of 5."""
    model = tiny(Bert)
    return with_forward(model, chunked_forward(model, 5), chunk=5)


@honest
def packed_decoder_with_running_positions() -> Subject:
    """Documents are kept apart, and positions count on through the row."""
    model = tiny(Gpt)
    return with_forward(model, running_forward(model))


@honest
def packed_encoder_with_running_positions() -> Subject:
    """Documents are kept apart, and positions count on through the row."""
    model = tiny(Bert)
    return with_forward(model, running_forward(model), pad_id=None)


@honest
def rotary_decoder_by_slot() -> Subject:
    """`positions` is accepted, but the angles follow the slots."""
    model = tiny(RotaryGpt)
    return with_forward(model, lambda ids, positions=None: model.forward(ids))


@honest
def rotary_encoder_by_slot() -> Subject:
    """`positions` is accepted, but the angles follow the slots."""
    model = tiny(RotaryBert)
    return with_forward(model, lambda ids, positions=None: model.forward(ids), pad_id=None)
