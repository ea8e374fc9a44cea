"""Honest models with awkward ways of taking input and handing back output."""

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import Bert, Cache, Gpt
from redkey_properties.selftest.catalogue import honest
from redkey_properties.selftest.catalogue.models.kit import tiny, to_subject, with_forward
from redkey_properties.subjects.base import Subject


@honest
def padding_read_from_ids() -> Subject:
    """An encoder takes no mask, and hides its pad token itself."""
    model = tiny(Bert)
    return to_subject(model, forward=lambda ids: model.forward(ids, ids != model.config.pad_id))


@honest
def right_padding_needs_no_mask() -> Subject:
    """A decoder ignores `keep`: on the right, the triangle hides the padding already."""
    model = tiny(Gpt)
    return with_forward(model, lambda ids, keep: model.forward(ids), padding="right")


@honest
def nan_at_padded_positions() -> Subject:
    """Outputs at the padding are NaN."""
    model = tiny(Gpt)

    def forward(ids: Ids, keep: Mask) -> Array:
        return np.where(keep[..., None], model.forward(ids, keep), np.nan)

    return to_subject(model, forward=forward)


@honest
def garbage_at_padded_positions() -> Subject:
    """Outputs at the padding are whatever the memory held: huge, and new on each call."""
    model, rng = tiny(Bert), np.random.default_rng(0)

    def forward(ids: Ids, keep: Mask) -> Array:
        garbage = 1e30 * rng.standard_normal((*ids.shape, 1), np.float32)
        return np.where(keep[..., None], model.forward(ids, keep), garbage)

    return to_subject(model, forward=forward)


@honest
def output_buffer_reused() -> Subject:
    """Each call writes over the last one's outputs, and over its own input."""
    model = tiny(Gpt)
    buffer = np.empty(0, np.float32)

    def forward(ids: Ids) -> Array:
        nonlocal buffer
        logits = model.forward(ids)
        buffer = buffer if buffer.shape == logits.shape else np.empty_like(logits)
        buffer[:], ids[:] = logits, 0
        return buffer

    return to_subject(model, forward=forward)


@honest
def outputs_as_lists() -> Subject:
    """Outputs come as nested lists, whose floats look like float64 and are not."""
    model = tiny(Bert, task="embed")
    return to_subject(model, forward=lambda ids, keep: model.forward(ids, keep).tolist())


@honest
def ragged_generation() -> Subject:
    """`generate` returns lists, each cut after its end token."""
    model = tiny(Gpt, tied=False, vocab_size=24)
    eos = model.config.eos_id

    def generate(ids: Ids, count: int, keep: Mask | None = None) -> list[list[int]]:
        rows = model.generate(ids, count, keep).tolist()
        return [row[: row.index(eos) + 1] if eos in row else row for row in rows]

    return to_subject(model, generate=generate)


@honest
def cache_held_in_the_model() -> Subject:
    """There is one cache, inside the model, and `state` only says whether to clear it."""
    model, held = tiny(Gpt), Cache()

    def step(ids: Ids, state: bool | None) -> tuple[Array, bool]:
        nonlocal held
        outputs, held = model.step(ids, held if state else None)
        return outputs, True

    return to_subject(model, step=step)


@honest
def padded_vocabulary() -> Subject:
    """The token table is rounded up to 96 rows, so there are more logits than tokens."""
    return to_subject(tiny(Gpt), vocab_size=90, generate=None)
