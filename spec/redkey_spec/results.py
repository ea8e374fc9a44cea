"""Verdicts, and the record of a run."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from redkey_spec.evidence import Evidence

# These topics, and each other topic's `.output`, are about form: a useless subject can pass them.
_FORM_TOPICS = ("output", "determinism")
# What makes a model a decoder, an encoder or an encoder-decoder.
DEFINING_TOPICS = ("causal", "bidirectional", "cross")
# Giving an original or a port asks for this comparison, so nothing else can stand in for it.
WITH_AN_ORIGINAL = ("numerics.original", "text.original", "tokenizer.ids", "server.numbers")
_COMPARISONS = (*WITH_AN_ORIGINAL, "numerics.values")
# Stands in `unloaded` for each target that a run which ended early left unfinished.
UNFINISHED = "The run was interrupted before this target was checked in full."
NOT_RUN = "pytest did not run its test."  # so what an earlier run found of that claim stands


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
    statement: str = ""  # the claim, with the figures that this subject declares
    source: str = ""
    causes: tuple[str, ...] = ()  # the ids of those that the notes name
    coverage: str = ""  # if only a part of the subject could be tried: a sentence that says which
    target: str = ""  # as the user wrote it; empty for the reference and for a subject in code
    module: str = ""  # the first of the subject's modules that departs from the original
    is_slip: bool = False  # the failure is shown to lie in how the subject was plugged in
    applies: bool = True  # false for a skip where the subject lacks by design what it is about

    @property
    def topic(self) -> str:
        return self.claim.partition(".")[0]

    @property
    def alarming(self) -> bool:
        """Broken, and not known to be."""
        return self.verdict.broken and not self.expected

    @property
    def earns_ok(self) -> bool:
        """It held, and is about more than form."""
        about_form = self.topic in _FORM_TOPICS or self.claim.endswith(".output")
        return self.verdict.held and not about_form

    @property
    def is_undecided_comparison(self) -> bool:
        undecided = self.verdict is Verdict.INCONCLUSIVE and not self.expected
        return undecided and self.claim in _COMPARISONS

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
    made: str = field(default="", compare=False)  # when, in ISO 8601
    complete: bool = True  # false if the run ended early
    stopped: str = ""  # what ended it early, if not an interruption: wrong use, or a crash
    unloaded: dict[str, str] = field(default_factory=dict)  # why, by target
    untried: tuple[str, ...] = ()  # the subjects left with nothing to try, as by --claim
    versions: dict[str, str] = field(default_factory=dict)
    hardware: dict[str, str] = field(default_factory=dict)
    # Measurements that are not verdicts, as tidy records: "power", "benchmarks", ...
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    @property
    def counts(self) -> Counter[Verdict]:
        return Counter(result.verdict for result in self.results)

    @property
    def unearned(self) -> list[str]:
        """The subjects that were to be tried, and of which nothing held beyond form."""
        excused = {result.subject for result in self.results if result.earns_ok} | {*self.untried}
        return list(dict.fromkeys(r.subject for r in self.results if r.subject not in excused))

    @property
    def objection(self) -> str:
        """Why the run is not `ok`; empty if it is."""
        if refused := [target for target, why in self.unloaded.items() if why != UNFINISHED]:
            return f"{few(refused)} could not be loaded"
        if alarming := [result for result in self.results if result.alarming]:
            slips = all(result.is_slip for result in alarming)
            return "an adapter needs mending" if slips else "a claim is broken"
        if self.unloaded or not self.complete:
            return "the run did not finish" if self.stopped else "the run was interrupted"
        if self.strict and self.counts[Verdict.INCONCLUSIVE]:
            return "a claim is inconclusive, and the run is strict"
        if any(result.is_undecided_comparison for result in self.results):
            return "the comparison of numbers is undecided"
        if unearned := self.unearned:
            alone = not self.untried and len({result.subject for result in self.results}) == 1
            whose = "" if alone else f" for {few(unearned)}"
            return f"no claim beyond output and determinism passed{whose}"
        if not any(result.earns_ok for result in self.results):
            return "no claim was tried"
        return ""

    @property
    def ok(self) -> bool:
        return not self.objection


def few(names: Collection[str], most: int = 5) -> str:
    """The first names, and how many more there are: a line can't hold a whole survey's."""
    shown = ", ".join(list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
