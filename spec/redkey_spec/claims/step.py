"""What a step of training does: its loss, what the optimiser is given, and what then moves."""

from collections.abc import Iterator, Sequence

import numpy as np

from redkey_spec.claim import claim
from redkey_spec.inputs import Floats
from redkey_spec.relations import Exact, Same
from redkey_spec.results import few

_SOURCE = "GPT, section 3.1"
_GRADIENTS = "gradients.derivative", "gradients.same_visibility"


@claim(
    "step.loss",
    source="GPT, section 3.1, equation 1",
    rests_on=["gradients.only_scored"],
    variants={
        "scaled": "A sum, or a share of the mean, as when a loop accumulates or scales its loss.",
        "own_loss": "Another loss that rises and falls with it, as with smoothing or weights.",
    },
)
def loss(own: float, cross_entropy: float) -> Same:
    """The loss that is differentiated is the mean cross-entropy of the model's logits."""
    complaint = f"the loss is {own:.6g}, but the logits' cross-entropy is {cross_entropy:.6g}"
    return Same(np.array([cross_entropy]), np.array([own]), complaint=complaint)


@claim(
    "step.gradient",
    source=_SOURCE,
    rests_on=_GRADIENTS,
    variants={
        "clipped": "The gradient is clipped first, by its norm or by value.",
        "divided": "It is divided first: by the micro-batches, their tokens or the loss's scale.",
    },
)
def gradient(fresh: Floats, given: Floats, number: int) -> Same:
    """The optimiser is given the gradient of this step's batch, and of no earlier one.

    Both are [W,S]: some entries of each weight.
    """
    complaint = f"in step {number}, what the optimiser is given for {{place}} is {{gap:.1%}} off"
    return Same(fresh, given, complaint=f"{complaint} that step's own gradient")


@claim(
    "step.moves",
    source=_SOURCE,
    rests_on=[*_GRADIENTS, "step.gradient"],
    variants={"lost_in_rounding": "In half precision, some steps are too small to be stored."},
)
def moves(
    moved: Sequence[str], stuck: Sequence[str], frozen_but_moved: Sequence[str], steps: int
) -> Iterator[Exact]:
    """Every trainable weight that gets a gradient moves, and no frozen one does."""
    yield Exact(bool(moved), f"{steps} steps moved no weight")
    yield Exact(not stuck, f"{steps} steps gave a gradient to {few(stuck)}, but did not move that")
    yield Exact(
        not frozen_but_moved, f"{steps} steps moved what is frozen: {few(frozen_but_moved)}"
    )


@moves.clause
def once(repeated: Sequence[str]) -> Exact:
    """As when two optimisers hold one weight, or `step` is called twice."""
    return Exact(not repeated, f"One gradient is used for two steps of {few(repeated)}")


@claim("step.descends", source=_SOURCE, rests_on=[*_GRADIENTS, "step.loss", "step.moves"])
def descends(before: float, after: float, steps: int) -> Exact:
    """A few steps lower the loss of their own batches."""
    went = f"went from {before:.7g} to {after:.7g}"
    return Exact(after < before, f"Over {steps} steps the loss of their own batches {went}")


@descends.clause
def towards_its_labels(fall: float, rise: float, of_what: str) -> Exact:
    """A loss of its own, such as a distilled one, may cost the labels a little."""
    return Exact(rise < fall / 2, f"The loss fell by {fall:.3g}, but {of_what} rose by {rise:.3g}")


@descends.clause
def downhill(climbing: Sequence[str]) -> Exact:
    """The other weights' progress would hide it in the loss."""
    return Exact(not climbing, f"The steps move {few(climbing)} up the gradient, and not down")


@descends.clause
def own_partners(pair_by_pair: float, in_one_batch: float) -> Same:
    """Of a preference loss: how it changes when two rejected replies change places."""
    complaint = (
        "chosen replies are not held against their own rejected ones. Exchanging two of those "
        f"changes the batch's loss by {in_one_batch:.2g}, and its pairs' by {pair_by_pair:.2g}"
    )
    return Same(np.array([pair_by_pair]), np.array([in_one_batch]), complaint=complaint)


@claim("step.reloads", source=_SOURCE, rests_on=[*_GRADIENTS, "step.moves"])
def reloads(initial: Floats, saved: Floats, loaded: Floats) -> Same:
    """Saved and loaded again, the model gives the same outputs."""
    complaint = "once loaded, the outputs are off by {gap:.1%} of what training had changed"
    return Same((saved - initial).ravel(), (loaded - initial).ravel(), complaint=complaint)


@reloads.clause
def every_weight(lost: Sequence[str]) -> Exact:
    """In a few steps, a single weight may change the outputs too little to show in them."""
    return Exact(not lost, f"Loading did not bring back what was saved of {few(lost)}")


@claim("step.resumes", source=_SOURCE, rests_on=[*_GRADIENTS, "step.moves", "step.reloads"])
def resumes(saved: Floats, unbroken: Floats, resumed: Floats) -> Same:
    """A resumed run takes the same next steps as an unbroken one."""
    complaint = "a resumed run's steps are {gap:.1%} off an unbroken run's, in the outputs"
    return Same((unbroken - saved).ravel(), (resumed - saved).ravel(), complaint=complaint)
