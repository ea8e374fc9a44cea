"""Giving a port config.json in each form that is published, and finding the keys that it misreads.

A load may take seconds. So a form comes with all its edits at once, and is taken apart only if the
port departs or raises.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint
from redkey_properties.ports.harness.caller import PortCaller, PortCase
from redkey_properties.ports.oracles.forms import DEFAULTS, Form, owner_of

Keys = frozenset[str]


def in_each_form(port: PortCaller, options: Sequence[DesignedCheckpoint]) -> Iterator[PortCase]:
    """Each form that the port agrees on, and each least part of one that it does not."""
    defaults = [c for c in port.suite.defaults() if not c.costly or port.trial.effort(0, 1, 1)]
    blamed = defaultdict[str, set[str]](set)  # for each form, the keys that it goes on without
    refused = set[str]()
    for checkpoint, form in plan(defaults, options, refused):
        for case in _taken_apart(port, checkpoint, form, blamed[form.about]):
            if port.refusal(case):
                refused.add(form.about)
            yield case


def plan(
    defaults: Sequence[DesignedCheckpoint],
    options: Sequence[DesignedCheckpoint],
    refused: Collection[str] = (),
) -> Iterator[tuple[DesignedCheckpoint, Form]]:
    """All `defaults` lose their keys. Otherwise a form goes only where it makes a new edit.

    An edit that another form made is not new, unless that form has meanwhile been `refused`.
    """
    free = [each for each in (*defaults, *options) if not each.form]
    pairs = [(each, form) for each in free for form in each.oracle.forms]
    counts = Counter(edit for pair in pairs for edit in _edits(*pair))

    def order(pair: tuple[DesignedCheckpoint, Form]) -> tuple[bool, bool, int]:
        """One with a rare edit comes early, and brings the common ones along."""
        checkpoint, form = pair
        rarest = min((counts[edit] for edit in _edits(*pair)), default=0)
        return not form.whole, not form.whole and checkpoint in options, rarest

    made = defaultdict[str, set[str]](set)
    for checkpoint, form in sorted(pairs, key=order):
        old = (made[about] for about in made if about == form.about or about not in refused)
        new = _edits(checkpoint, form).difference(*old)
        if new or (checkpoint in defaults and form.about == DEFAULTS):
            made[form.about] |= new
            yield checkpoint, form
    yield from ((each, each.form) for each in defaults if each.form)  # designed for that one alone


def _edits(checkpoint: DesignedCheckpoint, form: Form) -> set[str]:
    """Each key with its value before and after. One size tells as much as another."""

    def shown(value: object) -> str:
        return "a size" if type(value) is int else repr(value)

    edits = set()
    for path, new in form.edits.items():
        owner, key = owner_of(checkpoint.oracle.settings, path)
        edits.add(f"{path} {shown(owner.get(key))} {'gone' if form.removes(path) else shown(new)}")
    return edits


def _taken_apart(
    port: PortCaller, checkpoint: DesignedCheckpoint, form: Form, blamed: set[str]
) -> Iterator[PortCase]:
    """A key that is to blame is put back, so that it hides nothing about the others."""

    @cache
    def case_of(keys: Keys) -> PortCase:
        return PortCase(checkpoint.in_form(form, keys))

    def state(keys: Keys) -> str:
        case = case_of(keys)
        return "raises" if port.refusal(case) else "agrees" if port.agrees(case) else "departs"

    while True:
        keys = frozenset(form.edits) - blamed
        wrong, refusal = state(keys), port.refusal(case_of(keys))
        # Part of a release's form is no published file, so a port may misread it and be sound.
        if wrong == "agrees" or (refusal and form.whole):
            yield case_of(keys)
            return
        said = refusal.finding.message if refusal else ""
        named = frozenset(keys & {*re.findall(r"\w+", said)})  # an error often names its key
        suspects = named if named and state(named) == wrong else keys
        needed = _fewest(sorted(suspects), lambda keys: state(keys) == wrong)  # noqa: B023
        yield case_of(needed)
        if not needed or form.whole:
            blamed |= needed
            return
        blamed.add(max(needed))


def _fewest(
    keys: Sequence[str], suffice: Callable[[Keys], bool], given: Keys = frozenset()
) -> Keys:
    """Of keys that suffice beside those `given`, some that still do, with none to spare."""
    if suffice(given):
        return Keys()
    if len(keys) == 1:
        return Keys(keys)
    early, late = keys[: len(keys) // 2], keys[len(keys) // 2 :]
    of_late = _fewest(late, suffice, given.union(early))
    return of_late | _fewest(early, suffice, given | of_late)
