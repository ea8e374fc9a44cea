"""One subject of a request, and its results as the user sees them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from traceback import format_exception
from typing import TYPE_CHECKING

from redkey.api.devices import bring_to_device
from redkey.own.claims import collected
from redkey.targets.naming import Identity, full_name, names
from redkey_spec.claim import Claim
from redkey_spec.errors import Caution, UsageError
from redkey_spec.results import Result

if TYPE_CHECKING:
    from redkey_properties.engine.runner import SubjectRun


@dataclass(frozen=True)
class Entry:
    """What is known of a subject before it runs. Unlike the subject, it can leave the worker."""

    name: str
    identity: Identity
    claims: tuple[str, ...]  # the ids of the selected claims that apply
    reasons: dict[str, str]  # of its known failures, by claim id
    again: tuple[str, str]  # what repeats a claim: the text before its id, and after
    statements: dict[str, tuple[str, str]]  # with their sources, by claim id
    devices: tuple[str, ...] = ()  # on which it and its original run, where that is known

    def reported_as(self, name: str, entries: Sequence["Entry"]) -> str:
        """Without claims it has no result to tie it to its target's row, so its name must."""
        if self.claims or not self.identity.target:
            return name
        rows = {entry.identity.target for entry in entries if entry.claims}
        return full_name(self.identity) if self.identity.target in rows and len(rows) > 1 else name

    def finish(self, result: Result) -> Result:
        """Say where a result is from and how to repeat it, and mark it if it is a known failure."""
        if not result.statement:  # the supervisor made it, without the claim at hand
            statement, source = self.statements[result.claim]
            result = replace(result, statement=statement, source=source)
        before, after = self.again
        reason = self.reasons.get(result.claim, "")
        again = f"{before}{result.claim}{after}"
        return replace(result, again=again, expected=reason, target=self.identity.target or "")


def names_in_one_run(entries: Sequence[Entry]) -> list[str]:
    """Subjects that were loaded apart knew nothing of each other, so their names may clash."""
    chosen = names([entry.identity for entry in entries])
    return [entry.reported_as(name, entries) for name, entry in zip(chosen, entries, strict=True)]


@dataclass(frozen=True)
class Loaded:
    """What loading some of a run's targets gave."""

    entries: list[Entry]
    unloaded: dict[str, str]  # why, by target
    # What the user asked for that suits none of these subjects. It may still suit the others.
    misfits: dict[str, UsageError | Caution]
    large: bool = False  # whether a model among them may fill the memory or all the cores


class NothingLoaded(UsageError):
    """The targets that loaded, if any, leave nothing to try."""

    def __init__(self, unloaded: dict[str, str]) -> None:
        super().__init__(unloaded)
        self.unloaded = unloaded

    def __str__(self) -> str:
        return "\n".join(self.unloaded.values())


def why_stopped(ending: BaseException) -> str:
    """What a saved run says of what ended it early. An interruption needs no words."""
    if isinstance(ending, KeyboardInterrupt):
        return ""
    return str(ending) if isinstance(ending, UsageError) else "".join(format_exception(ending))


def report_misfits(parts: Sequence[Loaded], unloaded: dict[str, str]) -> None:
    """Raise or warn of those that every part has. A target that did not load may be the cause."""
    parts = [part for part in parts if part.entries]
    if unloaded and not any(entry.claims for part in parts for entry in part.entries):
        raise NothingLoaded(unloaded)
    for key, misfit in parts[0].misfits.items():
        if not unloaded and all(key in part.misfits for part in parts):
            if isinstance(misfit, UsageError):
                raise misfit
            warnings.warn(misfit, stacklevel=2)


@dataclass(frozen=True)
class Candidate:
    entry: Entry
    subject_run: "SubjectRun"
    active: Callable[[], AbstractContextManager[None]]  # puts the target's own imports in force

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def claims(self) -> list[Claim]:
        return [claim for claim in self.subject_run.claims if claim.id in self.entry.claims]

    def result(self, claim: Claim) -> Result:
        with collected() as too_late, self.active():
            bring_to_device(self.subject_run.subject)
            result = self.subject_run.result(claim)
        for own in too_late:
            message = f"{own.id} was defined only when {self.name} was called, so it is not tried."
            warnings.warn(Caution(message), stacklevel=2)
        return self.entry.finish(result)

    def broken_beneath(self) -> list[Result]:
        """The failures seen so far in claims that were tried only for the selected ones' sake."""
        return [
            self.entry.finish(result)
            for result in self.subject_run.results.values()
            if result.verdict.broken and result.claim not in self.entry.claims
        ]

    def results(self) -> Iterator[Result]:
        """Each selected claim's result, after any new failure beneath it."""
        given: set[str] = set()
        for claim in self.claims:
            own = self.result(claim)
            for result in (*self.broken_beneath(), own):
                if result.claim not in given:
                    given.add(result.claim)
                    yield result
