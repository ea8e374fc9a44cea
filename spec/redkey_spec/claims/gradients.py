"""Where a loss's gradient flows, and what training leaves as it was."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.errors import brief
from redkey_spec.inputs import Floats, Ids, Mask
from redkey_spec.relations import Different, Exact, Same
from redkey_spec.results import Result
from redkey_spec.visibility import reads

# The claims that say who reads whom.
VISIBILITY = (
    *("causal.no_future", "causal.reads_past", "causal.prefix", "bidirectional.both_sides"),
    *("cross.whole_source", "causal.window", "bidirectional.window"),
)
MicroBatch = tuple[Ids, ...]  # ids and labels [B,T], and an encoder-decoder's source [B,S]
Accumulate = Callable[[Sequence[MicroBatch]], Floats]  # -> all weights' gradients, as one vector


class Flow(NamedTuple):
    """One backward pass. Each is [B,T]."""

    ids: Ids
    labels: Ids
    scored: Mask  # where the logits are, and not the labels
    of_vectors: Floats  # the size of the largest gradient in each token vector
    of_logits: Floats  # and in each position's logits

    @property
    def last(self) -> int:
        """The last position that gradient flows from, or should."""
        return int(np.flatnonzero((self.scored | (self.of_logits > 0)).any(axis=0))[-1])


@claim("gradients.only_scored", source="BERT, section 3.1")
def only_scored(flow: Flow, reads_its_tokens: Callable[[], bool]) -> Iterator[Exact]:
    """Gradient flows from every scored position, and from no other.

    It reaches the tokens too, if the model reads them. A head that starts at zero does not.
    """
    scored, flows = flow.scored, flow.of_logits > 0
    rows = {"ids": flow.ids, "labels": flow.labels, "gradient": flow.of_logits}
    stray = "the logits are not scored, but a gradient of {gradient:.1e} flows from them"
    yield Exact(scored | ~flows, stray, rows)
    yield Exact(flows | ~scored, "the logits are scored, but no gradient flows from them", rows)
    reaches = flow.of_vectors.any(axis=1, keepdims=True) | ~scored
    yield Exact(
        reaches if reaches.all() or reads_its_tokens() else True,
        "the outputs depend on the tokens, but no gradient reaches any token vector of the row",
        rows | {"gradient": flow.of_vectors},
    )


@only_scored.clause
def two_gradients(pair: Sequence[Floats], rows: int, length: int, shifts: bool) -> Iterator[Exact]:
    """A loss that shifts has no use for the last logits, so they may have been cut off."""
    yield Exact(
        len(pair) == 2, "`gradients` must return a pair: for the token vectors, and the logits"
    )
    for what, found, shortest in zip(
        ("token vectors", "logits"), pair, (length, length - shifts), strict=True
    ):
        yield Exact(
            found.ndim == 3 and len(found) == rows and shortest <= found.shape[1] <= length,
            f"The gradient of the {what} is {list(found.shape)}, not numbers of shape "
            f"[{rows}, {length}, D]",
        )
        yield Exact(np.isfinite(found).all(), f"The gradient of the {what} is not finite")


@claim(
    "gradients.no_future",
    source="GPT, section 3.1",
    rests_on=["gradients.only_scored"],
    despite=["gradients.only_scored"],
)
def no_future(flow: Flow) -> Same:
    """No gradient flows from a decoder's prediction to a later token."""
    sizes = flow.of_vectors[..., None] / (flow.of_vectors.max() or 1)  # [B,T,1]
    visible = reads(flow.last, np.arange(sizes.shape[1]), causal=True)[:, None]  # [T,1]
    complaint = f"{{gap:.1e}} of the largest gradient flows from the prediction at {flow.last}"
    return Same(sizes * visible, sizes, complaint=f"a share of {complaint} to {{place}}")


@claim(
    "gradients.accumulated",
    source="GPT, section 3.1, equation 1",
    rests_on=["gradients.only_scored"],
    variants={
        "mean_of_means": "A trainer weighs each micro-batch alike, as its model can't be told how "
        "many tokens there are in all."
    },
)
def accumulated(
    accumulate: Accumulate, batches: Sequence[MicroBatch], joined: MicroBatch, counts: list[int]
) -> Iterator[Exact | Same]:
    """The gradient that is accumulated over micro-batches is the whole batch's, however many
    tokens each of them scores.
    """
    in_parts, whole = accumulate(batches), accumulate([joined])
    on_one = f"On one batch with {sum(counts)} scored tokens, the gradient is"
    yield Exact(np.isfinite(whole).all(), f"{on_one} not finite")
    yield Exact(whole.any(), f"{on_one} 0")
    over = f"Over micro-batches with {counts} scored tokens, the accumulated gradient is"
    yield Exact(np.isfinite(in_parts).all(), f"{over} not finite")
    yield Same(
        whole, in_parts, complaint=f"{over} {{gap:.1%}} off that of the same rows as one batch"
    )


@accumulated.clause
def of_the_weights(returned: Any, numbers: int) -> Exact:
    wanted = "the weights' gradients, in a list or a dict"
    return Exact(
        numbers > 1, f"`accumulate` should return {wanted}, but returned {brief(returned)}"
    )


@accumulated.clause
def of_its_batch(accumulate: Accumulate, one: MicroBatch, other: MicroBatch) -> Different:
    complaint = "`accumulate` returned much the same for two batches, so it is no gradient."
    return Different(accumulate([one]), accumulate([other]), complaint)


def table_gap(one: Floats, other: Floats) -> float:
    """The largest difference between two tables, either of which may be transposed."""
    alike = (table for table in (other, other.T) if table.shape == one.shape)
    return min((float(abs(one - table).max()) for table in alike), default=np.inf)


@claim("gradients.stay_tied", source="Transformer, section 3.4")
def stay_tied(before: Sequence[Floats], after: Sequence[Floats], steps: int) -> Iterator[Exact]:
    """Tied weights are still one table after a step of training."""
    for when, tables in ("Before training", before), (f"After {steps} steps", after):
        yield Exact(
            [table.ndim for table in tables] == [2, 2], "`tied` must return a pair of matrices"
        )
        are_finite = all(np.isfinite(table).all() for table in tables)
        yield Exact(are_finite, f"{when}, a table holds values that are not finite")
        gap = table_gap(*tables)
        yield Exact(gap == 0, f"{when}, the two tables differ by up to {gap:.1e}")


Results = Mapping[str, Result]  # by id: the claims of visibility, and those that they rest on


def lost_claims(before: Results, after: Results) -> list[Result]:
    held = [key for key in after if key in before and before[key].verdict.held]
    return [after[key] for key in held if after[key].verdict.broken]


@claim("gradients.same_visibility", source="GPT, section 3.2")
def same_visibility(
    old: Floats, new: Floats, before: Results, after: Results, steps: int
) -> Iterator[Exact]:
    """Fine-tuning changes the outputs, and leaves visibility as it was."""
    for lost in lost_claims(before, after):
        when = f"held before training, but not after {steps} steps"
        yield Exact(False, f"The claim {lost.claim} {when}. {lost.message}")
    has_diverged = np.isnan(new).any() and not np.isnan(old).any()
    yield Exact(not has_diverged, f"After {steps} steps the outputs hold NaN")
    is_changed = not np.array_equal(old, new)
    yield Exact(is_changed, f"{steps} steps of `train` changed no output of this model")


@claim("gradients.derivative", source="GPT, section 3.1", rests_on=["gradients.only_scored"])
def derivative(by_differences: Floats, by_gradient: Floats, rounding: float) -> Same:
    """Each weight's gradient is the derivative of the loss.

    Both sides [K] are the loss's slopes along K directions.
    """
    complaint = "{place} is {gap:.1%} off the loss's own differences"
    return Same(by_differences, by_gradient, complaint=complaint, rounded=by_differences + rounding)


@derivative.clause
def of_a_batch(loss: float, by_weight: Mapping[str, Floats]) -> Iterator[Exact]:
    yield Exact(np.isfinite(loss), f"On ordinary tokens the loss is {loss}")
    for name, gradient in by_weight.items():
        yield Exact(np.isfinite(gradient).all(), f"The gradient of {name} is not finite")
    yield Exact(any(each.any() for each in by_weight.values()), "No weight gets a gradient")


@claim("gradients.original", source="GPT, section 3.1", rests_on=["gradients.derivative"])
def original(theirs: Floats, ours: Floats, rounding: float) -> Same:
    """Each weight's gradient is the original's."""
    complaint = "{place} is {gap:.1%} off the original's"
    return Same(theirs, ours, complaint=complaint, rounded=theirs + rounding)
