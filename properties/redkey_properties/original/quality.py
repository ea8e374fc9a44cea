"""What a lossy copy loses: the KL divergence and the first choices of logits, or the cosine."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.models.harness.outputs import in_place
from redkey_properties.original.models import blaming_the_original
from redkey_properties.original.pair import Pair
from redkey_properties.subjects.models import Model
from redkey_spec.inputs import Floats, Mask
from redkey_spec.texts import PARAGRAPHS

_LENGTH, _MOST_AT_THE_END = 64, 256
_BLOCK = 8  # tokens that count as one sample, as neighbours are alike


class Estimate(NamedTuple):
    """A mean, in its 95% interval."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Floats, most: float = np.inf) -> "Estimate":
        """Of values from 0 to `most`."""
        from scipy.special import stdtrit  # slow to import, and most runs have no original

        means = [part.mean() for part in np.array_split(values, max(len(values) // _BLOCK, 2))]
        half = stdtrit(len(means) - 1, 0.975) * np.std(means, ddof=1) / len(means) ** 0.5
        # A share that is the same in every block may still differ in one block of so many.
        half = half or (3 / len(values) if most == 1 else 0)
        return cls(*np.clip(values.mean() + np.array([0, -half, half]), 0, most).tolist())


@dataclass(frozen=True)
class Quality:
    loss: Estimate  # the KL divergence in nats, or one less the cosine
    changed: Estimate | None  # the share of first choices, for logits
    gap: float  # the typical one
    sample: str  # in words

    def __str__(self) -> str:
        mean, low, high = self.loss
        if self.changed is None:
            cosine = f"{1 - mean:.5f} ({1 - high:.5f} to {1 - low:.5f})"
            return f"On {self.sample}, the cosine with the original's outputs is {cosine}."
        same, most, least = (1 - share for share in self.changed)
        return (
            f"On {self.sample}, the KL divergence from the original is {mean:.2g} nats "
            f"({low:.2g} to {high:.2g}), and the first choice agrees on {same:.1%} "
            f"({least:.1%} to {most:.1%})."
        )


def accepted_loss(pair: Pair) -> tuple[float, str] | None:
    """What the user accepts, and the keyword that says so."""
    model = pair.subject
    if model.max_kl is None and model.min_cosine is None:
        return None
    keyword, outputs = ("max_kl", "logits") if pair.are_logits else ("min_cosine", "vectors")
    limit = getattr(model, keyword)
    model.require(limit is not None, f"its outputs are {outputs}, whose limit is {keyword}=.")
    return limit if pair.are_logits else 1 - limit, f"{keyword}={limit:g}"


def quality_of(trial: Trial[Model]) -> Quality:
    """On short rows, of which a verdict takes more than a figure. Take it with `trial.cached`."""
    pair = Pair(trial)
    count = len(PARAGRAPHS) if accepted_loss(pair) or pair.small else trial.effort(2, 4, 12)
    rows = (pair.small_case(_LENGTH, draw=draw) for draw in range(count))
    return _measured(pair, list(map(partial(_with_text, pair), rows, PARAGRAPHS)), _LENGTH, "{}")


def quality_at_the_end(pair: Pair, case: ModelCase) -> Quality:
    """Of a long row, where a lost window or a coarse cache costs most."""
    paragraphs = islice(cycle(PARAGRAPHS), case.length)  # each has at least one token
    case = _with_text(pair, case, *paragraphs)
    where = f"the last {{}} in a row of {case.length:,}"
    return _measured(pair, [case], min(case.length // 4, _MOST_AT_THE_END), where)


def _measured(pair: Pair, rows: list[ModelCase], last: int, words: str) -> Quality:
    """On the `last` tokens of each row."""
    figures, gaps = [], []
    for case in rows:
        inputs = pair.inputs(case).in_one_segment()
        end = inputs.part(slots=slice(-last, None))
        with blaming_the_original():
            theirs = in_place(pair.original.returned(inputs), "forward", 1, case.length)[:, -last:]
        theirs = frameworks.widened(theirs, copy=True)  # the two may write to one buffer
        ours = in_place(pair.returned(inputs), "forward", 1, case.length)[:, -last:]
        ours = frameworks.beside(frameworks.widened(ours), theirs)
        figures.append(_figures(theirs[0], ours[0], pair.choices, pair.are_logits))
        both = pair.original.narrow(theirs, "forward", end), pair.narrow(ours, "forward", end)
        gaps += pair.gap(*both)[0].tolist()
    losses, changes = np.concatenate(figures, axis=1)
    sample = f"{len(losses):,} {'tokens of text' if rows[0].tokens else 'random tokens'}"
    changed = Estimate.of(changes, most=1) if pair.are_logits else None
    return Quality(Estimate.of(losses), changed, float(np.median(gaps)), words.format(sample))


def _with_text(pair: Pair, case: ModelCase, *paragraphs: str) -> ModelCase:
    """If either model has a tokenizer."""
    model, ids = pair.subject, tuple[int, ...]()
    if not (tokenize := model.tokenize or pair.original.subject.tokenize):
        return case
    for paragraph in paragraphs:
        if len(ids) < case.length:
            more = frameworks.as_numbers(returned := tokenize(paragraph))
            is_ids = more is not None and more.ndim == 1 and more.dtype.kind in "iu"
            model.require(is_ids, f"tokenize must return a list of ids, not {returned!r:.60}.")
            ids += tuple(map(int, returned))
    if not 0 <= min(ids) <= max(ids) < model.vocab_size:  # as with a tiny model's real tokenizer
        return case
    ids = ids[: case.length]
    source = ids * pair.has_source
    start = getattr(model, "start_id", None) if source else None
    ids = ids if start is None else (start, *ids[:-1])
    return replace(case, length=len(ids), source=len(source), tokens=(ids, source))


def _figures(theirs: Any, ours: Any, choices: Mask, are_logits: bool) -> Floats:
    """[T,D] each -> [2,T]: each token's loss, and whether its first choice is another."""
    xp = frameworks.namespace(theirs)
    if not choices.all():
        theirs, ours = (each[:, frameworks.beside(choices, each)] for each in (theirs, ours))
    if are_logits:
        p, q = _log_softmax(theirs, xp), _log_softmax(ours, xp)
        losses = (xp.exp(p) * (p - q)).sum(-1)
    else:
        one, other = (x / (x * x).sum(-1)[:, None] ** 0.5 for x in (theirs, ours))
        losses = ((one - other) ** 2).sum(-1) / 2  # one less the cosine, without its rounding
    changes = theirs.argmax(-1) != ours.argmax(-1)
    return np.array([frameworks.to_numpy(losses), frameworks.to_numpy(changes)], np.float64)


def _log_softmax(logits: Any, xp: Any) -> Any:
    shifted = logits - xp.amax(logits, axis=-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1))[:, None]
