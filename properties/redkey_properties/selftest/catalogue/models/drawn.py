"""Faults that wait for an input which no planned case has, so that only Hypothesis finds them."""

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import Bert, Gpt
from redkey_properties.selftest.catalogue import fault
from redkey_properties.selftest.catalogue.models.kit import delayed, tiny, with_forward, with_mixing
from redkey_properties.subjects.base import Subject


@fault("causal.no_future", "batch", "padding")
def leak_in_a_tile_of_five_to_seven_rows() -> Subject:
    """The kernel for batches that just overflow a tile of four rows reads one token ahead."""
    return with_mixing(tiny(Gpt), lambda x: 0.5 * delayed(x, -1) * (len(x) in (5, 6, 7)))


@fault("causal.no_future", "batch", "padding")
def leak_among_few_tokens() -> Subject:
    """A row that only repeats two or three tokens takes a shortcut with no mask."""
    model = tiny(Gpt)

    def forward(ids: Ids) -> Array:
        outputs = model.forward(ids)
        is_plain = np.array([len(row) >= 7 and len(np.unique(row)) <= 3 for row in ids])
        return outputs + is_plain[:, None, None] * delayed(outputs, -1)

    return with_forward(model, forward)


@fault("batch.alone", "positions")
def short_tile_of_rows_loses_its_positions() -> Subject:
    """In a batch of five to seven rows, those after the first tile of four all have position 0."""
    model = tiny(Bert)

    def forward(ids: Ids, keep: Mask | None = None) -> Array:
        positions = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
        positions[4:] *= len(ids) > 7
        return model.forward(ids, keep, positions)

    return with_forward(model, forward, padding="right")
