"""What a lossy copy loses: the KL divergence and the first choices of logits, or the cosine."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.findings import Finding, inconclusive
from redkey_spec.inputs import Floats

BLOCK = 8  # tokens that count as one sample, as neighbours are alike
_NARROWEST_VECTOR = 32  # a narrower answer is taken for class logits


class Estimate(NamedTuple):
    """A mean, in its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Floats, block: int, most: float = np.inf) -> "Estimate":
        """Of values from 0 to `most`."""
        from scipy.special import stdtrit  # slow to import, and most runs have no original

        if len(values) < 2:
            return cls(float(values[0]), 0, most)
        means = [part.mean() for part in np.array_split(values, max(len(values) // block, 2))]
        half = stdtrit(len(means) - 1, 0.975) * np.std(means, ddof=1) / len(means) ** 0.5
        # A share that is the same in every block may still differ in one block of so many.
        half = half or (3 / len(values) if most == 1 else 0)
        return cls(*np.clip(values.mean() + np.array([0, -half, half]), 0, most).tolist())


class Limit(NamedTuple):
    """The loss that a user accepts."""

    loss: float
    keyword: str  # with its value

    @classmethod
    def of(cls, subject: Any, are_logits: bool) -> Self | None:
        if subject.max_kl is None and subject.min_cosine is None:
            return None
        keyword, outputs = ("max_kl", "logits") if are_logits else ("min_cosine", "vectors")
        limit = getattr(subject, keyword)
        subject.require(limit is not None, f"its outputs are {outputs}, whose limit is {keyword}=.")
        return cls(limit if are_logits else 1 - limit, f"{keyword}={limit:g}")

    def unless_too_close(self, quality: "Quality", held: Finding) -> Finding:
        close = inconclusive(f"It is too close to {self.keyword} to call. {quality}")
        return held if quality.loss.high <= self.loss else close


@dataclass(frozen=True)
class Quality:
    loss: Estimate  # the KL divergence in nats, or one less the cosine
    changed: Estimate | None  # the share of first choices, for logits
    gap: float  # the typical one
    sample: str  # in words

    @classmethod
    def of(cls, figures: Floats, are_logits: bool, gap: float, sample: str, block: int) -> Self:
        """From what `figures_of` gives."""
        losses, changes = figures
        changed = Estimate.of(changes, block, most=1) if are_logits else None
        return cls(Estimate.of(losses, block), changed, gap, sample)

    def __str__(self) -> str:
        mean, low, high = self.loss
        if self.changed is None:
            cosine = f"{1 - mean:.5f} ({max(1 - high, -1):.5f} to {1 - low:.5f})"
            return f"On {self.sample}, the cosine with the original's outputs is {cosine}."
        same, most, least = (1 - share for share in self.changed)
        return (
            f"On {self.sample}, the KL divergence from the original is {mean:.2g} nats "
            f"({low:.2g} to {high:.2g}), and the first choice agrees on {same:.1%} "
            f"({least:.1%} to {most:.1%})."
        )


def are_class_logits(subject: Any, width: int) -> bool:
    """Of a row's answer: as the limit that its user gives says, or else by its width."""
    if width > 1 and (subject.max_kl or subject.min_cosine):
        return subject.max_kl is not None
    return width < _NARROWEST_VECTOR


def figures_of(theirs: Any, ours: Any, are_logits: bool) -> Floats:
    """[N,D] each -> [2,N]: each one's loss, and whether its first choice is another."""
    xp = frameworks.namespace(theirs)
    if are_logits and theirs.shape[1] == 1:  # a score is the logit of yes against no
        theirs, ours = (xp.concatenate([0 * each, each], axis=1) for each in (theirs, ours))
    if are_logits:
        p, q = log_softmax(theirs), log_softmax(ours)
        losses = (xp.exp(p) * (p - q)).sum(-1)
    else:
        one, other = (x / (x * x).sum(-1)[:, None] ** 0.5 for x in (theirs, ours))
        losses = ((one - other) ** 2).sum(-1) / 2  # one less the cosine, without its rounding
    changes = theirs.argmax(-1) != ours.argmax(-1)
    return np.array([frameworks.to_numpy(losses), frameworks.to_numpy(changes)], np.float64)


def log_softmax(logits: Any) -> Any:
    """[N,V], in their own framework."""
    xp = frameworks.namespace(logits)
    shifted = logits - xp.amax(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1))[:, None]
