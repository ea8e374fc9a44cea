"""A decoder's output depends on its own token and the earlier ones, and on nothing else.

`inputs` is a batch: `.slots` numbers its columns, and `.keep` marks its real tokens.

`others` has a different token in every slot. `.changed(others, where)` takes the marked ones.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Forward, Ids, ModelInputs
from redkey_spec.relations import Moved, Same, Unmoved
from redkey_spec.visibility import across_chunks, pairs, reads, same_text, through_layers

_GPT, _T5 = "BOS red key .", "BOS <S0> red key <S1>"


@claim(
    "causal.no_future",
    source="GPT, section 3.1",
    rests_on=["output.varies"],
    consults=["batch.independent"],
    figures=lambda: [
        pairs("GPT", _GPT, _GPT, causal=True),
        pairs("T5's decoder", _T5, _T5, causal=True),
    ],
)
def no_future(inputs: ModelInputs, others: ModelInputs, cut: Ids) -> Unmoved:
    """An output never depends on a later token."""
    later = inputs.slots >= cut  # [B,T], from each row's own cut [B,1]
    earlier = ~reads(inputs.slots, cut, causal=True, prefix=inputs.prefix)
    return Unmoved(inputs, inputs.changed(others, later & inputs.keep), earlier & inputs.keep)


@claim(
    "causal.no_length",
    source="GPT, section 3.1",
    rests_on=["determinism.no_trace", "causal.no_future"],
)
def no_length(forward: Forward, inputs: ModelInputs, length: int) -> Same:
    """An output does not depend on how many tokens follow it."""
    start = inputs.part(slots=slice(length))
    routes = f"{len(inputs.slots)} tokens and only the first {length} of them"
    return Same(forward(inputs)[:, :length], forward(start), routes, at=np.s_[:, :length])


@claim(
    "causal.reads_past",
    source="GPT, section 3.1",
    rests_on=["determinism.no_trace", "causal.no_future"],
    despite=["causal.no_future"],
)
def reads_past(
    inputs: ModelInputs, others: ModelInputs, key: int, window: int | None, chunk: int | None
) -> Moved:
    """An output depends on its own token and on every earlier one."""
    changed = inputs.changed(others, (inputs.slots == key) & inputs.keep)
    readers = reads(inputs.slots, key, causal=True, window=window)
    return Moved(inputs, changed, readers & same_text(inputs, key, chunk), f"Changing token {key}")


reaches = reads_past.clause(through_layers)


@claim(
    "causal.prefix",
    source="T5, section 3.2.1",
    rests_on=["causal.reads_past"],
    despite=["causal.no_future"],
)
def prefix(
    inputs: ModelInputs, others: ModelInputs, key: int, window: int | None, chunk: int | None
) -> Moved:
    """In a prefix language model, every position reads the whole prefix."""
    changed = inputs.changed(others, (inputs.slots == key) & inputs.keep)
    readers = reads(inputs.slots, key, causal=True, prefix=inputs.prefix, window=window)
    return Moved(inputs, changed, readers & same_text(inputs, key, chunk), f"Changing token {key}")


@claim(
    "causal.window",
    source="Longformer, section 3.1",
    rests_on=["output.varies"],
    consults=["batch.independent"],
)
def window(
    inputs: ModelInputs, others: ModelInputs, cuts: Iterable[Ids], reach: int, chunk: int | None
) -> Iterator[Unmoved]:
    """With a sliding window or chunks, no output depends on a token beyond the layers' reach."""
    for cut in cuts:
        early, late = inputs.slots < cut - reach, inputs.slots >= cut
        yield Unmoved(inputs, inputs.changed(others, early & inputs.keep), late & inputs.keep)
    yield from across_chunks(inputs, others, chunk)
