"""Finding the first module of a model that departs from its original's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.judges.judge import sentence
from redkey_properties.inside.matching import matches, with_neighbours
from redkey_properties.inside.row import Match, Original, WatchedRow
from redkey_properties.inside.watching import Spot, Trace, can_be_watched, kept_slots
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.models.harness.case import ModelCase
from redkey_spec.claims import numerics
from redkey_spec.evidence import Gaps
from redkey_spec.precision import Precision

UNMATCHED = "Its modules match none of the original's, so only outputs were compared."
# Odd lengths, which no width or number of heads is likely to equal.
_LENGTH, _SOURCE = 61, 23
_MOST_LOOKALIKES = 6  # kinds of match that prove false, before the attempt is given up


@dataclass(frozen=True)
class Look:
    """What one row showed."""

    matches: list[Match]
    row: WatchedRow | None = None
    first: Match | None = None  # that departs
    modules: tuple[str, str] = ("", "")  # in which that arose: ours, and the original's

    @property
    def plots(self) -> tuple[Gaps, ...]:
        if (first := self.first) is None:
            return ()
        names = [str(each.ours) for each in self.matches]
        typical = [
            numerics.telling_gap(each.gaps, each.bounds, each.of_experts) for each in self.matches
        ]
        gaps, bounds = ([float(each[side]) for each in typical] for side in (0, 1))
        slots = list(map(str, kept_slots(first.length)))
        return (
            Gaps("module", names, gaps, bounds, names.index(str(first.ours))),
            Gaps("position", slots, first.gaps.tolist(), first.bounds.tolist()),
        )


class Inside:
    def __init__(self, model: ModelCalls, original: Original | None, precision: Precision) -> None:
        self.model, self._original, self.precision = model, original, precision
        self.is_possible = original is not None and can_be_watched(model.subject.forward)
        self._looks: dict[ModelCase, Look] = {}
        self._matched: dict[Spot, Spot] = {}  # on the short row, for all rows
        self._wider: dict[Spot, Spot] = {}  # with those that match only by their place
        self._lookalikes: set[tuple[str, bool]] = set()

    @cached_property
    def short_row(self) -> ModelCase:
        return self.fitted(self.model.small_case(_LENGTH))

    def fitted(self, case: ModelCase) -> ModelCase:
        """One plain row of about that size, whose tokens' axis can be told from any other."""
        room = self.model.subject.max_length - case.start
        length = min(max(case.length, _LENGTH) | 1, (room - 1) | 1)
        source = min(max(case.source, _SOURCE) | 1, (self.model.subject.max_length - 1) | 1)
        source -= 2 * (source == length)
        return ModelCase(length, source=source * self.model.has_source, start=case.start)

    @property
    def decides(self) -> bool:
        """In float32 the outputs show as much. Quantising may honestly hit one module hard."""
        is_quantised = self.precision.weight_bits or self.precision.shared_scales
        return self.is_possible and self.precision.coarse and not is_quantised

    def agreement(self, layers: int) -> str:
        """In words, if enough matched for each layer to be seen."""
        count = len(self.look(self.short_row).matches)
        words = f"Inside, {count:,} tensors agree with the original's, each within its own noise."
        return words if count > max(layers, 2) else ""

    @property
    def unwatched(self) -> str:
        """In words, the further rows in which no module could be compared."""
        failed = [case for case, look in self._looks.items() if not look.matches]
        if not failed or self.short_row in failed:
            return ""
        rows = " or ".join(map(_in_words, failed))
        return f"Modules could not be compared in {rows}, but only outputs."

    def placed(self, failure: Finding, case: ModelCase) -> Finding:
        """Its last note names the first module that departs on such a row, or says why not."""
        if not self.look(case).first and self._wider.keys() > self._matched.keys():
            self._matched, self._looks = self._wider, {}  # a gross fault leaves no match by value
        look = self.look(case)
        if look.first is None:
            agree = (
                f"The {len(look.matches):,} tensors that match the original's agree, uncompiled."
            )
            return failure.plus(note=(agree if look.matches else UNMATCHED) * self.is_possible)
        ours, theirs = (f"`{name}`" if name else "the outermost" for name in look.modules)
        twin = "" if ours == theirs else f", which is the original's {theirs}"
        later = sum(match.departs for match in look.matches) - 1
        others = (
            f"Of the later tensors, {later:,} depart{'s' * (later == 1)} too"
            if later
            else "Nothing else departs"
        )
        notes = (
            f"{others}, when each module is given the same input.",
            f"The first module that departs is {ours}{twin}.",
        )
        evidence = *(each for each in failure.evidence if not isinstance(each, Gaps)), *look.plots
        return replace(
            failure, notes=(*failure.notes, *notes), evidence=evidence, module=look.modules[0]
        )

    def of_a_module(self, failure: Finding, case: ModelCase) -> Finding:
        """For a failure that was found inside."""
        failure = self.placed(replace(failure, evidence=()), case)
        *notes, place = failure.notes
        tensor = self.look(case).first
        assert tensor
        row = f"That is in {_in_words(case)}."
        return replace(
            failure, message=f"{place} {sentence(tensor.relation.complaint)}.", notes=(*notes, row)
        )

    def look(self, case: ModelCase) -> Look:
        if (case := self.fitted(case)) not in self._looks:
            try:
                self._looks[case] = self._look(case) if self.is_possible else Look([])
            except Stop:  # being watched may be all that it can't stand
                self._looks[case] = Look([])
        return self._looks[case]

    def _look(self, case: ModelCase) -> Look:
        if case != self.short_row and not self.look(self.short_row).matches:
            return Look([])
        assert self._original
        inputs = self.model.inputs(case).in_one_segment()
        row = WatchedRow(self.model, self._original, self.precision, inputs)
        if self._matched:
            return self._without_lookalikes(row)
        theirs = row.original("float32", {})[0]
        self._matched = matches(row.ours, theirs)
        self._wider = wider = with_neighbours(self._matched, row.ours, theirs)
        look = self._without_lookalikes(row)
        if (first := look.first) is None:
            return look
        earlier = takewhile(lambda spot: spot != first.ours, wider)
        if all(spot in self._matched or _kind(spot) in self._lookalikes for spot in earlier):
            return look
        self._matched = wider
        closer = self._without_lookalikes(row)
        return closer if closer.first else look

    def _without_lookalikes(self, row: WatchedRow) -> Look:
        while len(self._lookalikes) <= _MOST_LOOKALIKES:
            kept = {o: t for o, t in self._matched.items() if _kind(o) not in self._lookalikes}
            found, theirs = row.compared(kept)
            first = next((each for each in found if each.departs), None)
            if first is None:
                return Look(found, row)
            if row.is_real(first, found):
                agreeing = found[: found.index(first)]
                ours = _culprit(row.ours, first.ours, {each.ours for each in agreeing})
                other = _culprit(theirs, first.theirs, {each.theirs for each in agreeing})
                return Look(found, row, first, (ours, other))
            self._lookalikes.add(_kind(first.ours))
        return Look([])


def _in_words(row: ModelCase) -> str:
    return f"a row of {row.length:,} tokens" + f" from position {row.start:,}" * bool(row.start)


def _kind(spot: Spot) -> tuple[str, bool]:
    """The same in each layer."""
    return re.sub(r"\d+(?=\.|$)", "", spot.module), spot.is_input


def _culprit(trace: Trace, departing: Spot, agreeing: Iterable[Spot]) -> str:
    """The innermost module that ran all the way from the last tensor that agrees to this one."""
    earlier = trace.sightings[: trace.sightings.index((departing, departing))]
    last = next((spot for spot, first in reversed(earlier) if first in agreeing), None)
    if last is None:
        return departing.maker
    names = zip(last.reader.split("."), departing.maker.split("."), strict=False)
    return ".".join(name for name, _ in takewhile(lambda pair: pair[0] == pair[1], names))
