"""The tokens that drawn rows miss: special ones, and single rows of a table."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from redkey_properties.engine.findings import OriginalStop
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.budget import SMALL, size_of
from redkey_properties.models.harness.case import ModelCase
from redkey_properties.original.pair import Pair
from redkey_properties.original.tables import odd_rows
from redkey_properties.subjects.models import Model
from redkey_spec.inputs import Ids, ModelInputs

MOST_SUSPECTS = 12  # that are tried again, each among other tokens
_LENGTH, _MOST_ROWS = 16, 128  # of a batch that holds the ids
_CONTEXTS = 6  # the rows that a suspect is put at the end of, and their length
_SUSPECT = 2  # bounds
# By profile: the ids that any model is given from each end of a list, and the most outputs that
# are computed to show a small model all its ids.
_FROM_EACH_END, _MOST_OUTPUTS = (16, 128, 4096), (2**26, 2**32, 2**36)
_CHEAP = 2**24  # outputs: so few are computed even if the tables can be read


class Vocabulary:
    """Take it with `trial.cached`."""

    def __init__(self, trial: Trial[Model]) -> None:
        self.pair = Pair(trial)
        models = self.pair.subject, self.pair.original.subject
        self.odd = odd_rows(*models)
        # No text holds padding, and a model may well hide it. A row that differs is wrong anyway.
        self.padding = _padding_ids(models) - {*(() if self.odd is None else self.odd.tolist())}
        self.starts = {getattr(model, "start_id", None) for model in models} - {None}

    @cached_property
    def suspects(self) -> list[ModelCase]:
        """None if any token departs: that is left to the other properties."""
        usual = self.pair.sample(self.pair.inputs(contexts(self.pair)))
        if np.median(usual.gaps[:, -1]) > self.pair.bound(usual.inputs):
            return []
        departing = sorted(self._departing(self._ids()), reverse=True)
        real = (token for _, token in departing if token not in self.padding)
        tokens = islice(dict.fromkeys(real), MOST_SUSPECTS)
        starts = [self._first(token) for token in self.padding if token in self.starts]
        return starts + [self._last(token) for token in sorted(tokens)]

    @property
    def endings(self) -> list[ModelCase]:
        """A head finds where a row ends by its special tokens."""
        ids = sorted(self.pair.subject.reserved_ids - self.padding)
        return [self._last(token) for token in ids[:MOST_SUSPECTS]]

    def _first(self, token: int) -> ModelCase:
        return replace(self.pair.small_case(1), ends_with=token)

    def _last(self, token: int) -> ModelCase:
        return replace(contexts(self.pair), ends_with=token)

    @property
    def coverage(self) -> str:
        """Empty if every token was compared."""
        size, seen = self.pair.subject.vocab_size, self.pair.tally.seen
        if self.odd is not None or len(seen | self.padding) == size:
            return ""
        return f"{len(seen):,} of the {size:,} tokens were compared with the original's."

    def _ids(self) -> Ids:
        pair, effort = self.pair, self.pair.trial.effort
        every = np.arange(pair.subject.vocab_size)
        most = effort(*_MOST_OUTPUTS) if self.odd is None else _CHEAP
        if size_of(pair.subject) < SMALL and len(every) * pair.profile.width <= most:
            return np.setdiff1d(every, [*self.padding])
        # Added tokens come last in a vocabulary.
        lists = sorted(pair.subject.reserved_ids), every if self.odd is None else self.odd
        count = effort(*_FROM_EACH_END)
        ends = [token for ids in lists for token in (*ids[:count], *ids[-count:])]
        return np.setdiff1d(np.array(ends, np.int64), [*self.padding])

    def _departing(self, ids: Ids) -> Iterator[tuple[float, int]]:
        """Each id whose output departs, after its gap. The first slot has an ordinary token."""
        length = min(_LENGTH, self.pair.subject.max_length, len(ids) + 1)
        size = (length - 1) * max(min(self.pair.budget.tokens // length, _MOST_ROWS), 1)
        for start in range(0, len(ids), size or 1):
            yield from self._in_one_batch(ids[start : start + size], length)

    def _in_one_batch(self, ids: Ids, length: int) -> list[tuple[float, int]]:
        pair, rows = self.pair, -(-len(ids) // (length - 1))
        inputs = pair.inputs(
            replace(pair.small_case(length, rows), source=length * pair.has_source)
        )
        for tokens in filter(np.size, (inputs.ids, inputs.source)):
            tokens[:, 1:].flat[: len(ids)] = ids
        try:
            gaps = pair.sample(inputs).gaps
        except OriginalStop:  # it may refuse a token, such as an image's placeholder
            halves = np.array_split(ids, 2) if len(ids) > 1 else ()
            return [found for half in halves for found in self._in_one_batch(half, length)]
        pair.tally.seen |= {*inputs.ids.ravel().tolist()}
        departs = gaps > _SUSPECT * pair.bound(inputs)
        return list(zip(gaps[departs].tolist(), inputs.ids[departs].tolist(), strict=True))


class AtOneToken(Pair):
    """A padding id may start a target, but no source holds it."""

    def inputs(self, case: ModelCase) -> ModelInputs:
        inputs = super().inputs(case)
        if case.ends_with not in self.outer.cached(Vocabulary).padding:
            return inputs
        return replace(inputs, source=super().inputs(replace(case, ends_with=None)).source)


def contexts(pair: Pair) -> ModelCase:
    return pair.small_case(_CONTEXTS, rows=_CONTEXTS)


def _padding_ids(models: tuple[Model, Model]) -> set[int]:
    """But for those that end a text too."""
    inferred = (each for model in models for each in model.inferred)
    pads = {token for each in inferred if each.keyword == "special_ids" for token in each.value}
    pads |= {model.pad_id for model in models if model.pad_id is not None}
    return pads - {getattr(model, "eos_id", None) for model in models}
