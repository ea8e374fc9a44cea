"""Which targets and subjects of two runs are the same, though they are called differently."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from redkey_reports.tables import grouped
from redkey_spec.results import Run


class _Address(NamedTuple):
    """What a target names, however its path is spelt."""

    place: str
    variable: str

    def overlaps(self, other: "_Address") -> bool:
        whole = not (self.variable and other.variable)
        return self.place == other.place and (whole or self.variable == other.variable)


def _split(target: str) -> tuple[str, str]:
    place, _, variable = target.rpartition(":")
    return (place, variable) if place.endswith(".py") else (target, "")


def _address(target: str) -> _Address:
    place, variable = _split(target)
    scheme = next((each for each in ("hf:", "ref:") if place.startswith(each)), "")
    return _Address(scheme + os.path.abspath(place.removeprefix(scheme)), variable)  # noqa: PTH100


def overlapping(target: str, others: Iterable[str]) -> list[str]:
    own = _address(target)
    return [other for other in others if target and own.overlaps(_address(other))]


def loaded_targets(run: Run) -> list[str]:
    """The targets that have results."""
    return list(dict.fromkeys(result.target for result in run.results if result.target))


def respelt(earlier: Run, later: Run) -> Run:
    """`earlier`, with its targets and subjects called as `later` calls them.

    A name holds its target as that was typed, or only if another subject had the same name.
    """
    spellings = {_address(target): target for target in (*loaded_targets(later), *later.unloaded)}
    names: dict[str, str] = {}
    for brief in (True, False):
        then, now = _subjects(earlier, brief), _subjects(later, brief)
        names |= {then[key]: now[key] for key in then.keys() & now.keys()}
    targets = {
        target: spellings.get(_address(target), target) for target in loaded_targets(earlier)
    }
    results = (
        replace(r, subject=names.get(r.subject, r.subject), target=targets.get(r.target, ""))
        for r in earlier.results
    )
    untried = (names.get(name, name) for name in earlier.untried)
    return replace(earlier, results=tuple(results), untried=tuple(untried))


def _subjects(run: Run, brief: bool) -> dict[tuple[str, str], str]:
    """The names by their place and the rest, or if `brief`, by their place and their own name."""

    def key(subject: str, target: str) -> tuple[str, str]:
        place = _split(target)[0]
        name = subject.partition(f" ({place}")[0] if brief else subject
        return _address(target).place, name.replace(place, "")

    pairs = dict.fromkeys((r.subject, r.target) for r in run.results if r.target)
    alike = grouped(pairs, lambda pair: key(*pair))
    return {key: found[0][0] for key, found in alike.items() if len(found) == 1}
