"""The tokens that drawn rows miss: special ones, and single rows of a table or of a head."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from redkey_properties.engine.findings import Finding, failed
from redkey_properties.models.harness.evidence import show
from redkey_properties.original.departures import DepartureTester
from redkey_properties.original.pair import OriginalStop, Sample
from redkey_properties.original.tables import odd_rows
from redkey_spec.inputs import Ids
from redkey_spec.results import few
from redkey_spec.subjects.models import Model

_LENGTH, _MOST_ROWS = 16, 128  # of a batch that holds the ids
_MOST_SUSPECTS = 12  # that are tried again, each among other tokens
# By profile: the ids that any model is given from each end of a list, and the most outputs that
# are computed to show a small model all its ids.
_FROM_EACH_END, _MOST_OUTPUTS = (16, 128, 4096), (2**26, 2**32, 2**36)
_CHEAP = 2**24  # outputs: so few are computed even if the tables can be read
# A logit is wrong if it is usually off by this many bounds, and by this share of its size.
_BOUNDS, _SHARE = 3, 0.25


class Vocabulary:
    def __init__(self, tester: DepartureTester) -> None:
        self.tester, self.runner = tester, tester.runner
        models = self.runner.model, tester.pair.original.model
        self.padding, self.odd = _padding_ids(models), odd_rows(*models)

    def check(self) -> Finding | None:
        """A fault that strikes any token is left to the search."""
        tester = self.tester
        usual = tester.sample(tester.contexts())
        if np.median(usual.gaps[:, -1]) > tester.bound(usual.inputs):
            return None
        suspects = sorted(self._departing(self._ids()), reverse=True)
        tokens = islice(dict.fromkeys(token for _, token in suspects), _MOST_SUSPECTS)
        wrong = {token: gap for token in sorted(tokens) if (gap := self._confirmed(token))}
        if not wrong:
            return self._wrong_logits(usual) if tester.pair.are_logits and tester.lossy else None
        first, ids = next(iter(wrong)), ", ".join(map(str, wrong))
        which = f"the id {ids}" if len(wrong) == 1 else f"the ids {ids}"
        more = " There may be more." if len(wrong) == _MOST_SUSPECTS else ""
        rows = tester.contexts(first).part(rows=[0])
        return failed(
            f"Outputs depart from the original's at {which}, after any other tokens.{more} "
            f"At {first}, they are {wrong[first]:.1e} or more from the original's.",
            show(rows, marked=(rows.ids.shape[1] - 1,)),
            notes=["Likely cause: a row of the token table is lost or moved, or an id is changed."],
        )

    @property
    def coverage(self) -> str:
        """Empty if every token was compared."""
        size, seen = self.runner.model.vocab_size, self.tester.tally.seen
        if self.odd is not None or len(seen | self.padding) == size:
            return ""
        return f"{len(seen):,} of the {size:,} tokens were compared with the original's."

    def _ids(self) -> Ids:
        runner, effort = self.runner, self.runner.trial.effort
        every = np.arange(runner.model.vocab_size)
        most = effort(*_MOST_OUTPUTS) if self.odd is None else _CHEAP
        if runner.small and len(every) * runner.output_profile.width <= most:
            return np.setdiff1d(every, [*self.padding])
        # Added tokens come last in a vocabulary.
        lists = sorted(runner.model.reserved_ids), every if self.odd is None else self.odd
        count = effort(*_FROM_EACH_END)
        ends = [token for ids in lists for token in (*ids[:count], *ids[-count:])]
        return np.setdiff1d(np.array(ends, np.int64), [*self.padding])

    def _departing(self, ids: Ids) -> Iterator[tuple[float, int]]:
        """Each id whose output departs, after its gap. The first slot has an ordinary token."""
        runner = self.runner
        length = min(_LENGTH, runner.model.max_length, len(ids) + 1)
        size = (length - 1) * max(min(runner.budget.tokens // length, _MOST_ROWS), 1)
        for start in range(0, len(ids), size or 1):
            yield from self._in_one_batch(ids[start : start + size], length)

    def _in_one_batch(self, ids: Ids, length: int) -> list[tuple[float, int]]:
        tester, rows = self.tester, -(-len(ids) // (length - 1))
        case = replace(self.runner.small_case(length, rows), source=length * self.runner.has_source)
        inputs = tester.inputs(case)
        for tokens in filter(np.size, (inputs.ids, inputs.source)):
            tokens[:, 1:].flat[: len(ids)] = ids
        try:
            sample = tester.sample(inputs)
        except OriginalStop:  # it may refuse a token, such as an image's placeholder
            halves = np.array_split(ids, 2) if len(ids) > 1 else ()
            return [found for half in halves for found in self._in_one_batch(half, length)]
        tester.tally.seen |= {*inputs.ids.ravel().tolist()}
        departs = sample.gaps > tester.bound(inputs)
        return list(zip(sample.gaps[departs].tolist(), inputs.ids[departs].tolist(), strict=True))

    def _confirmed(self, token: int) -> float:
        with suppress(OriginalStop):
            return self.tester.lasting_gap(self.tester.contexts(token))
        return 0

    def _wrong_logits(self, sample: Sample) -> Finding | None:
        """In a coarse format, one wrong logit among thousands is lost in their RMS."""
        gap, limit = self.tester.noise.gap, max(_BOUNDS * self.tester.noise.usual_bound, _SHARE)
        theirs, ours = (np.concatenate(gap.centred(x)) for x in (sample.originals, sample.outputs))
        errors = np.median(abs(ours - theirs), axis=0) - gap.slack * gap.size  # [V]
        shares = errors / np.maximum(np.median(abs(theirs), axis=0), gap.signal or 1)
        if not (wrong := np.flatnonzero(gap.choices)[shares > limit].tolist()):
            return None
        return failed(
            f"The logit of {few([str(token) for token in wrong])} departs from the original's on "
            f"most inputs, by up to {shares.max():.0%} of its size.",
            notes=["Likely cause: a row of the head, or of its bias, is lost or moved."],
        )


def _padding_ids(models: tuple[Model, Model]) -> set[int]:
    """No text holds them, and a model may well hide them, unless they end a text too."""
    inferred = (each for model in models for each in model.inferred)
    pads = {token for each in inferred if each.keyword == "special_ids" for token in each.value}
    pads |= {model.pad_id for model in models if model.pad_id is not None}
    return pads - {getattr(model, "eos_id", None) for model in models}
