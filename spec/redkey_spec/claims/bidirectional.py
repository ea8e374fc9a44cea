"""An encoder's output depends on the tokens on both sides of it."""

from collections.abc import Iterable, Iterator

from redkey_spec.claim import claim
from redkey_spec.inputs import Forward, Ids, ModelInputs
from redkey_spec.relations import Different, Moved, Unmoved
from redkey_spec.visibility import across_chunks, pairs, reads, same_text, through_layers

_BERT, _T5 = "[MASK] key .", "<S0> ."


@claim(
    "bidirectional.both_sides",
    source="BERT, section 3.1",
    rests_on=["determinism.no_trace"],
    consults=["batch.independent"],
    figures=lambda: [
        pairs("BERT", _BERT, _BERT, causal=False),
        pairs("T5's encoder", _T5, _T5, causal=False),
    ],
)
def both_sides(
    inputs: ModelInputs, others: ModelInputs, key: int, window: int | None, chunk: int | None
) -> Moved:
    """An encoder's output depends on every token, before and after it."""
    changed = inputs.changed(others, (inputs.slots == key) & inputs.keep)
    readers = reads(inputs.slots, key, causal=False, window=window)
    return Moved(inputs, changed, readers & same_text(inputs, key, chunk), f"Changing token {key}")


reaches = both_sides.clause(through_layers)


@claim(
    "bidirectional.mask_token", source="BERT, section 3.1", rests_on=["bidirectional.both_sides"]
)
def mask_token(forward: Forward, masked: ModelInputs, others: ModelInputs) -> Iterator[Different]:
    """The mask token hides a word, not a position: it reads the others and they read it.

    Each row ends in the mask token. It is cut off rather than replaced: a model that wrongly
    ignores it would read its replacement, and so seem to depend on it.
    """
    outputs, without = forward(masked), forward(masked.part(slots=slice(-1)))
    yield Different(outputs[:, :-1], without, "No other output depends on the mask token.")
    among_others = forward(masked.changed(others, masked.slots < masked.slots[-1]))
    complaint = "The mask token's output depends on no other token."
    yield Different(outputs[:, -1], among_others[:, -1], complaint)


@claim(
    "bidirectional.window",
    source="Longformer, section 3.1",
    rests_on=["output.varies"],
    consults=["batch.independent"],
)
def window(
    inputs: ModelInputs, others: ModelInputs, cuts: Iterable[Ids], reach: int, chunk: int | None
) -> Iterator[Unmoved]:
    """With a sliding window or chunks, no output depends on a token beyond the layers' reach,
    on either side.
    """
    for cut in cuts:
        early = (inputs.slots < cut - reach) & inputs.keep
        late = (inputs.slots >= cut) & inputs.keep
        yield Unmoved(inputs, inputs.changed(others, early), late)
        yield Unmoved(inputs, inputs.changed(others, late), early)
    yield from across_chunks(inputs, others, chunk)
