"""A text model with its original beside it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from redkey_properties.engine.findings import Stop, blaming_the_original, inconclusive
from redkey_properties.engine.judges import require
from redkey_properties.engine.noise import FLOAT32, Noise, usual_bound
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.quality import Limit, Quality, are_class_logits, figures_of
from redkey_properties.subjects.text import TextModel
from redkey_properties.texts.caller import TextCaller, one_text
from redkey_properties.texts.cases import in_batches, own_sample, paragraphs
from redkey_spec.claims import text
from redkey_spec.claims.text import Item
from redkey_spec.inputs import Floats
from redkey_spec.precision import ALLOWANCE, Precision


class TextPair(TextCaller):
    def __init__(self, trial: Trial[TextModel]) -> None:
        super().__init__(trial)
        assert self.subject.against
        self.original = TextCaller(trial.for_subject(self.subject.against))
        with blaming_the_original():
            first, again = self.original.first, self.original.run(self.usual)
        if (drift := self.gap(first, again).max()) > self.original.precision.floor:
            raise Stop(inconclusive(f"The original moves by {drift:.0e} between calls."))
        require(text.same_width(self.first.shape[1], first.shape[1]))
        self.are_logits = are_class_logits(self.subject, first.shape[1])
        self.limit = Limit.of(self.subject, self.are_logits)

    def originals(self, batch: Sequence[Item]) -> tuple[list[int], Floats]:
        """The rows that the original answers, and its answers [B,D], which are 0 in the others."""
        # A library takes an empty second text for none in a single call, and not in a batch.
        clear = [row for row, item in enumerate(batch) if all(text.parts(item)[1:])]
        with suppress(Stop):
            if len(clear) == len(batch):
                return clear, self.original.run(batch)
        rows, answers = [], np.zeros((len(batch), self.first.shape[1]))
        for row in clear:
            with suppress(Stop):
                answers[row] = self.original.alone([batch[row]])[0]
                rows.append(row)
        return rows, answers

    @cached_property
    def coarser(self) -> Precision:
        return max(self.precision, self.original.precision, key=usual_bound)

    @property
    def is_lossy(self) -> bool:
        return self.coarser.lossy or self.limit is not None

    @property
    def quality(self) -> Quality:
        return self.trial.cached(_quality)

    @cached_property
    def tolerance(self) -> Noise:
        if not self.is_lossy:
            rounding = max(self.rounding(), self.original.rounding())
            return one_text(Noise.sampled(self.coarser, lambda: rounding))
        # A fault that strikes only some texts stands out from what the others lose.
        bound = ALLOWANCE * max(self.quality.gap, self.coarser.rounding, FLOAT32.floor)
        bound = bound if self.limit else min(bound, usual_bound(self.coarser))
        return one_text(Noise.usual(self.coarser, bound))

    def gap(self, one: Floats, other: Floats) -> Floats:
        return self.original.gap(one, other)


def _quality(trial: Trial[TextModel]) -> Quality:
    """On the user's texts, or else on ours."""
    pair = TextPair(trial)
    batches = in_batches(own := own_sample(pair), 8) or [pair.usual, *paragraphs(pair)]
    with blaming_the_original():
        theirs = np.concatenate([pair.original.run(batch) for batch in batches])
    ours = np.concatenate([pair.run(batch) for batch in batches])
    gap = float(np.quantile(pair.gap(theirs, ours), 0.75))  # half of all scores may saturate
    sample = f"{len(ours):,} {'of your ' * bool(own)}texts"
    return Quality.of(figures_of(theirs, ours, pair.are_logits), pair.are_logits, gap, sample, 1)
