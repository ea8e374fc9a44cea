"""Packed documents that read each other, or differ from themselves alone."""

from collections.abc import Callable

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import Bert, Gpt
from redkey_properties.reference.features import packed_forward, same_document
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.designs import RotaryGpt, running_forward
from redkey_properties.selftest.catalogue.models.kit import tiny, to_subject, with_forward
from redkey_properties.subjects.base import Subject


@fault("packing.isolated")
def documents_ignored() -> Subject:
    """Positions restart with each document, but attention runs straight across."""
    model = tiny(Gpt)
    return to_subject(model, forward=packed_forward(model, lambda documents: np.array(True)))


@fault("packing.isolated")
def documents_ignored_with_keep() -> Subject:
    """Boundaries are looked for only without a padding mask: even one of all ones ends that."""
    model = tiny(Gpt)
    packed = packed_forward(model)

    def forward(ids: Ids, positions: Ids, documents: Ids, keep: Mask | None = None) -> Array:
        return packed(ids, keep, positions, documents if keep is None else None)

    return to_subject(model, forward=forward)


@fault("packing.isolated")
def boundary_off_by_one() -> Subject:
    """A document also reads the last token of the one before it."""

    def together(documents: Ids) -> Array:
        of_next_key = np.append(documents[:, 1:], documents[:, -1:], axis=1)
        return same_document(documents) | (documents[:, :, None] == of_next_key[:, None, :])

    model = tiny(Gpt)
    return to_subject(model, forward=packed_forward(model, together))


@fault("packing.isolated")
def documents_clamped_to_four() -> Subject:
    """There is room for four documents in a row, and later ones join the fourth."""
    model = tiny(Bert)
    return to_subject(
        model, forward=packed_forward(model, lambda d: same_document(np.minimum(d, 3)))
    )


@fault("packing.isolated", "bidirectional")  # it also cuts documents in two
def first_rows_boundaries_for_all() -> Subject:
    """Every row is split where the first row's documents end."""
    model = tiny(Bert)
    return to_subject(model, forward=packed_forward(model, lambda d: same_document(d[:1])))


@fault("packing.alone")
def packed_positions_run_on() -> Subject:
    """The path for several documents drops `positions`, so they do not restart."""
    model = tiny(Gpt)
    packed = packed_forward(model)

    def forward(ids: Ids, positions: Ids, documents: Ids) -> Array:
        several = (documents != documents[:, :1]).any()
        return packed(ids, None, None if several else positions, documents)

    return with_forward(model, forward)


def _running(spoil: Callable[[Array, Ids], Array], kind: type[Gpt] = Gpt) -> Subject:
    """A decoder that takes no `positions`, and whose outputs are spoilt given `documents`."""
    model = tiny(kind)
    sound = running_forward(model)
    return with_forward(model, lambda ids, documents: spoil(sound(ids, documents), documents))


@fault("packing.alone")
def later_documents_scaled() -> Subject:
    """Positions run on, and besides every document but number 0 is 5% too large."""
    return _running(lambda y, documents: y * np.where(documents > 0, 1.05, 1)[..., None])


@fault("packing.alone")
def later_documents_reversed() -> Subject:
    """Positions run on, and besides the logits after the first document are in reverse order."""
    return _running(lambda y, d: np.where((d != d[:, :1])[..., None], y[..., ::-1], y))


@fault("packing.alone")
def later_rotary_documents_scaled() -> Subject:
    """Only distances count, yet the documents after the first are 5% too large."""
    return _running(lambda y, d: y * np.where(d != d[:, :1], 1.05, 1)[..., None], RotaryGpt)


@fault("packing.alone")
def scaled_by_the_number_of_documents() -> Subject:
    """Positions run on, and besides the outputs are divided among the documents."""
    return _running(lambda y, d: y / (1 + np.ptp(d, axis=1))[:, None, None])
