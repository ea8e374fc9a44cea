"""What the subjects of a run are called, and which of them a known-failure heading means."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from redkey_spec.errors import Caution


class Identity(NamedTuple):
    """All that a subject may be called after."""

    name: str  # its own, or empty
    kind: str
    target: str | None  # None if it was handed over in code; empty for the reference
    variable: str
    address: str  # its target, narrowed to its variable if it has one


def names(found: Sequence[Identity]) -> list[str]:
    """Each subject's own name, or else its address. The address tells equal names apart."""
    uses = Counter(one.name for one in found)

    def name(one: Identity, by_position: str) -> str:
        own = one.name
        if not one.address:
            return by_position
        return own if own and uses[own] == 1 else full_name(one)

    return _numbered(map(name, found, _by_position(found)))


def headings(found: Sequence[Identity], listed: Collection[str], partial: bool) -> list[list[str]]:
    """For each subject, the listed headings that mean it. No heading means two subjects.

    `partial` says that a target did not load, so that positions can't be trusted.
    """
    by_position = _by_position(found)
    if partial:
        reused = {heading.rpartition(" #")[0] for heading in listed} - {""}
        pairs = zip(found, by_position, strict=True)
        by_position = ["" if one.name in reused else name for one, name in pairs]
        listed = [heading for heading in listed if heading not in reused]
    # The first of these to have a heading decides, so that a stored file keeps its meaning.
    spellings = (
        by_position,
        names(found),
        [full_name(one) for one in found],
        [one.address for one in found],
        [one.variable for one in found],
    )
    meant: list[list[str]] = [[] for _ in found]
    for heading in listed:
        spelling = next((each for each in spellings if heading in each), [])
        if spelling.count(heading) == 1:
            meant[spelling.index(heading)].append(heading)
        elif spelling:
            advice = "so it excuses nothing. Write the name that the report shows."
            warnings.warn(Caution(f"[{heading}] fits several subjects, {advice}"), stacklevel=2)
    return meant


def full_name(one: Identity) -> str:
    """Such as `tiny (model.py:subject)`."""
    own = one.name
    return f"{own} ({one.address})" if own and own != one.address else one.address


def _by_position(found: Sequence[Identity]) -> list[str]:
    """Such as `file.py` and `file.py #2`."""
    return _numbered(one.name or one.target or one.kind for one in found)


def _numbered(names: Iterable[str]) -> list[str]:
    taken: Counter[str] = Counter()
    result = []
    for name in names:
        free = name
        while taken[free]:
            taken[name] += 1
            free = f"{name} #{taken[name]}"
        taken[free] += 1
        result.append(free)
    return result
