"""The shapes that a function refuses, which are left out and listed.

A refusal is a plain limit on one size, such as "fewer than 2 keys", that spares the ordinary
shapes. It is measured once, on plain inputs. Whatever else raises is an error where a claim meets
it, so no mask, score or odd length can be excused here.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from redkey_properties.attention.harness.case import (
    AttentionCase,
    Widths,
    declared_widths,
    longest,
    planned_shapes,
)
from redkey_properties.engine.trial import Trial
from redkey_properties.floats.responses import Response, response_to
from redkey_properties.subjects.attention import Attention
from redkey_spec.results import few

_SHORT, _LONG, _ROWS, _HEADS = 16, 128, 8, 8  # the ordinary sizes
_FEWEST_WIDTHS = 1 / 4  # of those that are declared


@dataclass(frozen=True)
class Limits:
    """What is left to try."""

    subject: Attention  # with the `max_length` that it really has
    widths: Sequence[Widths]  # the narrowest first
    fewest: Mapping[str, int] = field(default_factory=dict)  # by a case's attribute, such as "keys"
    most: Mapping[str, int] = field(default_factory=dict)
    coverage: str = ""

    def allow(self, case: AttentionCase) -> bool:
        return case.suits(self.subject) and not self.exclude(case)

    def exclude(self, case: AttentionCase) -> bool:
        too_few = any(getattr(case, size) < n for size, n in self.fewest.items())
        return too_few or any(getattr(case, size) > n for size, n in self.most.items())

    def at_most(self, size: str, count: int) -> "Limits":
        return replace(self, most={**self.most, size: count})

    def saying(self, sentence: str) -> "Limits":
        return replace(self, coverage=f"{self.coverage} {sentence}".lstrip())

    def planned(self, trial: Trial[Attention], large: bool) -> list[AttentionCase]:
        """A shape that is too short is lengthened, to keep its widths, heads or long cache."""
        shapes = []
        for shape in planned_shapes(trial, self.subject, self.widths, large):
            queries = max(shape.queries, self.fewest.get("queries", 1))
            keys = max(shape.keys, self.fewest.get("keys", 1), queries * (not shape.extra_queries))
            queries = keys if self.subject.equal_lengths else queries
            shapes.append(replace(shape, queries=queries, keys=keys))
        return list(filter(self.allow, shapes))


def declared_limits(subject: Attention) -> Limits:
    return Limits(subject, declared_widths(subject))


def measured_limits(
    trial: Trial[Attention],
    known: Limits,
    call: Callable[[AttentionCase], object],
    who: str = "it",
    large: bool = True,
) -> Limits:
    """Those of `call`, within the known ones. `large` is as for `planned_shapes`."""
    response, limits = cache(lambda case: response_to(call, case)), known

    def refuses(case: AttentionCase) -> bool:
        return response(case) is Response.REFUSED

    if any(map(refuses, known.planned(trial, large))):
        survey = _Survey(known, refuses, lambda limits: limits.planned(trial, large))
        if refused := survey.run():
            limits = survey.limits.saying(f"Not tried, as {who} refused them: {refused}.")
    shapes = limits.planned(trial, large)
    too_large = [shape.pairs for shape in shapes if response(shape) is Response.OUT_OF_MEMORY]
    if (least := min(too_large, default=0)) > _LONG**2:  # on less, the claims are inconclusive
        ran_out = f"Not tried, as memory ran out: {least:,} scores or more."
        return limits.at_most("pairs", least - 1).saying(ran_out)
    return limits


class _Survey:
    """From a small ordinary shape, one size at a time is moved to each of its ends."""

    def __init__(
        self,
        known: Limits,
        refuses: Callable[[AttentionCase], bool],
        planned: Callable[[Limits], list[AttentionCase]],
    ) -> None:
        self.limits, self.refuses, self.planned = known, refuses, planned
        self.words: list[str] = []
        # The ordinary lengths, which are less where little is declared.
        most = longest(known.subject)
        self.short = min(max(most // 16, 2), _SHORT)
        self.long = min(max(most // 4, self.short + 1), _LONG, most)

    def run(self) -> str:
        """What is refused, in words. Empty if its limits leave too little, or are untrue."""
        declared = len(self.limits.widths)
        self._find_widths()
        if len(self.limits.widths) < _FEWEST_WIDTHS * declared:
            return ""
        shapes = self.planned(self.limits)
        taller = self._shape("queries", self.short + 1)
        if taller.extra_queries and self._refuses(taller):
            self.limits = self.limits.at_most("extra_queries", 0)
            self.words.append("more queries than keys")
        if not self.limits.subject.equal_lengths:
            self._find_fewest("queries", "one query")
        self._find_fewest("keys", "one key")
        for size in "keys", "queries":
            self._find_most(size, self.long)
        self._find_most("rows", _ROWS)
        self._find_most("heads", _HEADS)
        # A shape that it answers must be checked, whatever its neighbours do.
        is_true = all(map(self.refuses, filter(self.limits.exclude, shapes)))
        return "; ".join(self.words) if is_true else ""

    def _find_widths(self) -> None:
        square, known = (self.short, self.short), self.limits.widths
        refused = [widths for widths in known if self.refuses(AttentionCase(*square, widths))]
        if refused:
            self.limits = replace(self.limits, widths=[x for x in known if x not in refused])
            self.words.append(f"width{'s' * (len(refused) > 1)} {few(list(map(str, refused)))}")

    def _find_fewest(self, size: str, only_one: str) -> None:
        least = self.limits.fewest.get(size, 1)
        taken = (n for n in range(least, self.short) if not self._refuses(self._shape(size, n)))
        if (fewest := next(taken, self.short)) > least:
            self.limits = replace(self.limits, fewest={**self.limits.fewest, size: fewest})
            self.words.append(only_one if fewest == 2 else f"fewer than {fewest} {size}")

    def _find_most(self, size: str, ordinary: int) -> None:
        """A limit below the ordinary size is none, so the claims will meet it."""

        def refuses(count: int) -> bool:
            return self._refuses(self._shape(size, count))

        largest = max(getattr(shape, size) for shape in self.planned(self.limits))
        if largest > ordinary and refuses(largest) and not refuses(ordinary):
            most = bisect_left(range(largest), True, lo=ordinary, key=refuses) - 1
            self.limits = self.limits.at_most(size, most)
            self.words.append(f"more than {most:,} {size}")
            if size == "keys":  # so that the longest caches reach just that far
                subject = replace(self.limits.subject, max_length=most)
                self.limits = replace(self.limits, subject=subject)

    def _shape(self, size: str, count: int) -> AttentionCase:
        """The small ordinary shape with one other size, or if that is ruled out, a square."""
        ordinary = AttentionCase(self.short, self.short, self.limits.widths[0])
        changed: dict[str, Any] = {size: count}
        if self.limits.allow(shape := replace(ordinary, **changed)) or size in ("rows", "heads"):
            return shape
        return replace(ordinary, queries=count, keys=count)

    def _refuses(self, case: AttentionCase) -> bool:
        return self.limits.allow(case) and self.refuses(case)
