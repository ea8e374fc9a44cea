"""Where a loss's gradient flows, and what training leaves as it was.

In these rules `of_vectors` and `of_logits` are [B,T]: the size of the largest gradient in each
token vector, and in each position's logits.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import Same
from redkey_spec.results import Verdict
from redkey_spec.visibility import reads

# The claims that say who reads whom.
VISIBILITY = (
    *("causal.no_future", "causal.reads_past", "causal.prefix", "bidirectional.both_sides"),
    *("cross.whole_source", "causal.window", "bidirectional.window"),
)
Verdicts = Mapping[str, Verdict]  # by id: the claims of visibility, and those that they rest on
MicroBatch = tuple[Ids, ...]  # ids and labels [B,T], and an encoder-decoder's source [B,S]


@claim("gradients.only_scored", source="BERT, section 3.1")
def only_scored(of_vectors: Floats, of_logits: Floats, scored: Mask) -> tuple[Mask, Mask]:
    """Gradient flows from every scored position, and from no other."""
    flows_if_scored = (of_logits > 0) == scored  # [B,T]
    reaches_a_token = np.asarray(of_vectors.any(axis=1))  # [B]
    return flows_if_scored, reaches_a_token


@claim(
    "gradients.no_future",
    source="GPT, section 3.1",
    rests_on=["gradients.only_scored"],
    despite=["gradients.only_scored"],
)
def no_future(of_vectors: Floats, predicting: int, rounding: float) -> Mask:
    """No gradient flows from a decoder's prediction to a later token."""
    visible = reads(predicting, np.arange(of_vectors.shape[1]), causal=True)  # [T]
    return np.asarray(visible | (of_vectors <= rounding * of_vectors.max()))


@claim(
    "gradients.accumulated",
    source="GPT, section 3.1, equation 1",
    rests_on=["gradients.only_scored"],
)
def accumulated(
    accumulate: Callable[[Sequence[MicroBatch]], Floats], batches: Sequence[MicroBatch]
) -> Same:
    """The gradient that is accumulated over micro-batches is the whole batch's, however many
    tokens each of them scores.
    """
    whole = tuple(np.concatenate(arrays) for arrays in zip(*batches, strict=True))
    return Same(accumulate(batches), accumulate([whole]))


def table_gap(one: Floats, other: Floats) -> float:
    """The largest difference between two tables, either of which may be transposed."""
    alike = (table for table in (other, other.T) if table.shape == one.shape)
    return min((float(abs(one - table).max()) for table in alike), default=np.inf)


@claim("gradients.stay_tied", source="Transformer, section 3.4")
def stay_tied(one: Floats, other: Floats) -> bool:
    """Tied weights are still one table after a step of training."""
    return table_gap(one, other) == 0


def lost_claims(before: Verdicts, after: Verdicts) -> list[str]:
    return [key for key in after if key in before and before[key].held and after[key].broken]


@claim("gradients.same_visibility", source="GPT, section 3.2")
def same_visibility(old: Floats, new: Floats, before: Verdicts, after: Verdicts) -> bool:
    """Fine-tuning changes the outputs, and leaves visibility as it was."""
    diverged = np.isnan(new).any() and not np.isnan(old).any()
    return not (np.array_equal(old, new) or diverged or lost_claims(before, after))
