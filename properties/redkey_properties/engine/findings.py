"""A verdict and its reasons, not yet tied to a subject or a claim."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from redkey_spec.evidence import Evidence
from redkey_spec.results import Verdict


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    message: str
    notes: tuple[str, ...] = ()
    evidence: tuple[Evidence, ...] = ()
    variant: str = ""
    # The smallest input that breaks the claim, if it is known to hold on those that are smaller.
    smallest: Any = None
    coverage: str = ""  # as a result's
    is_slip: bool = False
    applies: bool = True
    causes: tuple[str, ...] = ()
    module: str = ""
    rounding: float = 0  # in a pass, the largest difference that was put down to it
    # In a failure: the relation that was broken, and the indexes at which it was, the worst first.
    relation: Any = None
    at: Sequence[tuple[int, ...]] = ()
    size: float = 0  # of the gap or the movement there

    def plus(self, *evidence: Evidence, note: str = "") -> "Finding":
        notes = (*self.notes, note) if note else self.notes
        return replace(self, notes=notes, evidence=(*self.evidence, *evidence))

    def adding(self, sentence: str) -> "Finding":
        return replace(self, message=f"{self.message} {sentence}")


class Stop(Exception):
    """Ends a case from any depth, with this finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.message)
        self.finding = finding


def passed(how_hard: str, *evidence: Evidence) -> Finding:
    return Finding(Verdict.PASS, how_hard, evidence=evidence)


def variant(name: str, message: str, *evidence: Evidence) -> Finding:
    """`name` is a key of the claim's `variants`."""
    return Finding(Verdict.VARIANT, message, evidence=evidence, variant=name)


def errored(message: str, *evidence: Evidence) -> Finding:
    return Finding(Verdict.ERROR, message, evidence=evidence)


def inconclusive(why: str, *evidence: Evidence) -> Finding:
    return Finding(Verdict.INCONCLUSIVE, why, evidence=evidence)


class Inapplicable(str):
    """A reason to skip for which nothing could be added: the subject lacks that by design."""


def skipped(what_to_add: str) -> Finding:
    applies = not isinstance(what_to_add, Inapplicable)
    return Finding(Verdict.SKIPPED, str(what_to_add), applies=applies)


class OutOfMemory(Stop):
    """That is the machine's limit, and no fault of the subject's."""

    def __init__(self, finding: Finding, as_an_error: Finding) -> None:
        super().__init__(finding)
        self.as_an_error = as_an_error


class OriginalStop(Stop):
    """It is the original that raised, or that gave no usable outputs."""


@contextmanager
def blaming_the_original() -> Iterator[None]:
    try:
        yield
    except OutOfMemory:
        raise
    except Stop as stop:
        message = f"The original can't be compared: {stop.finding.message}"
        raise OriginalStop(errored(message, *stop.finding.evidence)) from None


class Enough(BaseException):
    """Ends a call of the subject from within, as all that was wanted of it has been seen."""
