"""Verdicts, and the record of a run."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from redkey_spec.evidence import Evidence


class Verdict(StrEnum):
    PASS = "pass"
    VARIANT = "variant"
    FAIL = "fail"
    ERROR = "error"
    INCONCLUSIVE = "inconclusive"
    SKIPPED = "skipped"

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def held(self) -> bool:
        return self in (Verdict.PASS, Verdict.VARIANT)

    @property
    def broken(self) -> bool:
        return self in (Verdict.FAIL, Verdict.ERROR)


@dataclass(frozen=True)
class Result:
    """What became of one claim about one subject."""

    subject: str
    claim: str
    verdict: Verdict
    message: str = ""  # what broke, how hard the claim was tried, or why it was not
    notes: tuple[str, ...] = ()  # the conditions under which it breaks, and a likely cause
    evidence: tuple[Evidence, ...] = ()
    variant: str = ""  # which of the claim's variants was recognised
    again: str = ""  # a command that repeats this result
    expected: str = ""  # the reason given, if the user listed this as a known failure

    @property
    def topic(self) -> str:
        return self.claim.partition(".")[0]

    @property
    def alarming(self) -> bool:
        """Broken, and not known to be."""
        return self.verdict.broken and not self.expected

    @property
    def unexpected_pass(self) -> bool:
        return self.verdict.held and bool(self.expected)


@dataclass(frozen=True, kw_only=True)
class Run:
    """Everything that one command found, and what is needed to repeat it."""

    results: tuple[Result, ...] = ()
    seed: int = 0
    profile: str = "default"
    strict: bool = False
    complete: bool = True  # false if the run was interrupted
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    # Measurements that are not verdicts, as tidy records: "power", "benchmarks", ...
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    @property
    def counts(self) -> Counter[Verdict]:
        return Counter(result.verdict for result in self.results)

    @property
    def objection(self) -> str:
        """Why the run is not `ok`; empty if it is."""
        if any(result.alarming for result in self.results):
            return "a claim is broken"
        if not self.complete:
            return "the run was interrupted"
        if self.strict and self.counts[Verdict.INCONCLUSIVE]:
            return "a claim is inconclusive, and the run is strict"
        passed = {result.topic for result in self.results if result.verdict is Verdict.PASS}
        if not passed - {"output", "determinism"}:
            return "no claim beyond output and determinism passed"
        return ""

    @property
    def ok(self) -> bool:
        return not self.objection
