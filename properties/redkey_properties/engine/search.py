"""Trying a property: planned cases, then drawn ones, and then shrinking what broke it."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from redkey_properties.engine.drawing import falsify
from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.judges import judges_for
from redkey_properties.engine.properties import Property
from redkey_properties.engine.trial import Trial
from redkey_spec.errors import UsageError
from redkey_spec.evidence import Text
from redkey_spec.relations import Relation
from redkey_spec.results import Verdict

Test = Callable[[Any], Finding | None]


class Search:
    """One property, tried on one subject."""

    def __init__(self, property: Property, trial: Trial[Any]) -> None:
        self.property, self.cases = property, property.cases(trial)
        self.caller = self.cases.caller
        self.judges = judges_for(self.caller)
        self.tried: list[Any] = []
        self.doubt: Finding | None = None  # the first thing that could not be decided

    def run(self) -> Finding:
        return self.cases.last_word(self._verdict(), self._outcome)

    def _verdict(self) -> Finding:
        examples = [case for each in self.property.examples for case in each(self.caller)]
        for case in self.cases.planned(examples):
            if finding := self.failure(case):
                return self.broken(case, finding)
        planned = len(self.tried)
        if (strategy := self.cases.strategy()) is not None:
            found = falsify(
                self.cases.trial,
                strategy,
                self.failure,
                self.cases.draws(),
                self.cases.shrinks // 4,
                until=lambda: self.cases.has_drawn_enough(len(self.tried) - planned),
                skip_simplest=bool(planned),
            )
            if found:
                return self.broken(*found)
        return self.held(len(self.tried) - planned)

    def failure(self, case: Any) -> Finding | None:
        """A `fail` or an `error`, if the case ends in one."""
        if not self.cases.allows(case):
            return None
        finding = self._outcome(case)
        if finding and not finding.verdict.broken and not self.cases.allows(case):
            return None  # it has turned out to be too large
        self.tried.append(case)
        if finding and not finding.verdict.broken:
            self.doubt = self.doubt or finding
            return None
        return finding

    def held(self, drawn: int) -> Finding:
        """The verdict, once no case has failed."""
        finding = self.cases.summary(self.tried, drawn)
        for judge in self.judges.values():
            finding = judge.conclude(finding) if finding.verdict is Verdict.PASS else finding
        if finding.verdict is Verdict.FAIL:  # of the cases together
            return self._explained(None, finding)
        finding = self.doubt or finding
        is_pass = finding.verdict is Verdict.PASS
        return self.property.if_held(self.caller, finding) if is_pass else finding

    def broken(self, case: Any, first: Finding) -> Finding:
        """The verdict on the smallest case that fails as this one does."""

        def fails(other: Any) -> Finding | None:
            finding = self._outcome(other)
            return finding if finding and finding.verdict is first.verdict else None

        self.cases.failed_on(case)
        case, finding = self._shrunk(case, first, self.cases.smaller, fails)
        # If it comes and goes, it means little that a neighbour or a smaller case holds.
        redraws = {self.cases.redrawn(case, turn) for turn in (1, 2)} - {case}
        lasts = bool(redraws) and self.cases.affords(case) and all(map(fails, redraws))
        conditions = list(self._conditions(case)) if lasts else []
        smallest, known = case if lasts and self.cases.keeps_clear else None, finding
        case, finding = self._shrunk(
            case, known, self.cases.simpler, lambda c: self._like(known, c)
        )
        finding = replace(finding, notes=(*conditions, *known.notes), smallest=smallest)
        if finding.verdict is Verdict.FAIL:
            return self._explained(case, finding)
        return finding

    def _explained(self, case: Any, failure: Finding) -> Finding:
        """The failure stands, whatever becomes of its explanation."""
        try:
            return self.property.if_broken(self.caller, case, failure)
        except Stop:  # the subject refused an input that only the explanation needed
            return failure
        except UsageError:
            raise
        except Exception:
            note = "redkey itself failed in looking for the cause. Please report this."
            return failure.plus(Text(traceback.format_exc()), note=note)

    def _outcome(self, case: Any) -> Finding | None:
        """The first failure, or else a doubt. Doubts cost calls, so a second one ends the case."""
        redraws, doubt = _Redraws(self._relations, self.cases.redrawn, case), None
        try:
            for relation in self._relations(case):
                finding = self.judges[type(relation)](case, relation, redraws.of_next(relation))
                if finding and finding.verdict is Verdict.FAIL:
                    finding = self.property.unless(self.caller, case, finding)
                if finding and (finding.verdict.broken or doubt):
                    return finding if finding.verdict.broken else doubt
                doubt = doubt or finding
        except Stop as stop:
            return stop.finding
        return doubt

    def _relations(self, case: Any) -> Iterator[Relation]:
        return iter(self.property.body(self.caller, case))

    def _like(self, known: Finding, case: Any) -> Finding | None:
        try:
            for relation in self._relations(case):
                if finding := self.judges[type(relation)].at_first_sight(case, relation, known):
                    return finding if known.verdict is Verdict.FAIL else None
        except Stop as stop:
            return stop.finding if stop.finding.verdict is known.verdict else None
        return None

    def _shrunk(
        self, case: Any, finding: Finding, steps: Callable[[Any], Iterable[Any]], fails: Test
    ) -> tuple[Any, Finding]:
        """Hypothesis shrinks only what it drew, so planned cases need this."""
        seen, waiting = {case}, iter(steps(case))
        while len(seen) <= self.cases.shrinks and (other := next(waiting, None)) is not None:
            if other not in seen and self.cases.allows(other) and self.cases.affords(other):
                seen.add(other)
                if found := fails(other):
                    case, finding, waiting = other, found, iter(steps(other))
        return case, finding

    def _conditions(self, case: Any) -> Iterator[str]:
        for words, (first, *others) in self.cases.neighbours(case):
            allowed = [first, *filter(self.cases.allows, others)]
            if (
                self.cases.allows(first)
                and self.cases.affords(first)
                and not any(map(self._outcome, allowed))
            ):
                yield words


class _Redraws:
    """A case's relations on each of its redraws, which run only as far as they are asked for."""

    def __init__(
        self,
        relations: Callable[[Any], Iterator[Relation]],
        redrawn: Callable[[Any, int], Any],
        case: Any,
    ) -> None:
        self._relations, self._redrawn, self._case = relations, redrawn, case
        self._running: dict[int, Iterator[Relation]] = {}
        self._seen: defaultdict[int, Counter[type]] = defaultdict(Counter)  # by turn, from 0

    def of_next(self, relation: Relation) -> Callable[[int], Any]:
        """Its match is the one with its number among those of its kind: others may come and go."""
        kind = type(relation)
        self._seen[0][kind] += 1

        def again(turn: int) -> Relation | None:
            if turn not in self._running:
                self._running[turn] = self._relations(self._redrawn(self._case, turn))
            for each in self._running[turn]:
                self._seen[turn][type(each)] += 1
                if type(each) is kind and self._seen[turn][kind] == self._seen[0][kind]:
                    return each
            return None

        return again
