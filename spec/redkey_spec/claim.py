"""What a claim is, and the registry of them."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Generic, ParamSpec, TypeVar

from redkey_spec.errors import UsageError, suggest

P = ParamSpec("P")
R = TypeVar("R")

# In reading order: what later topics rest on comes first. Any other topic follows these.
TOPICS = (
    "figures",
    *("output", "determinism", "causal", "bidirectional", "cross", "padding", "batch", "packing"),
    *("positions", "segments", "pooled", "cache", "generation", "parameters", "numerics"),
    *("tokenizer", "text", "server", "attention", "operation", "sampling"),
    *("mlm", "nsp", "clm", "span", "denoise", "seq2seq", "preference"),
    *("stream", "packed", "chat"),
    *("loss", "gradients", "step"),
)


@dataclass(eq=False)
class Clause(Generic[P, R]):
    rule: Callable[P, R]

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self.rule(*arguments, **keywords)


@dataclass(frozen=True, eq=False)
class Claim:
    """One statement about an implementation, and its rule. Its id is public and stable."""

    id: str
    statement: str
    rule: Callable[..., Any]
    source: str = ""
    # If one of these fails, this claim is inconclusive: one cause should raise one alarm.
    rests_on: Sequence[str] = ()
    # Those beneath it whose failure, once the user lists it as known, leaves this one decidable.
    despite: Sequence[str] = ()
    # Other claims whose verdicts decide how this one is tried, such as on one row if rows mix.
    consults: Sequence[str] = ()
    # Legitimate departures from the documents, by name.
    variants: Mapping[str, str] = field(default_factory=dict)
    # Computes the worked example, as lines for `redkey spec` to show.
    figures: Callable[[], list[str]] = list
    # For a subject: words of the statement, and what it declares in their place.
    as_declared: Callable[[Any], Mapping[str, str]] | None = None
    # Further rules, for parts of the statement that need other inputs than the first rule's.
    clauses: list["Clause[..., Any]"] = field(default_factory=list)

    def clause(self, rule: Callable[P, R]) -> "Clause[P, R]":
        self.clauses.append(added := Clause(rule))
        return added

    @property
    def topic(self) -> str:
        return self.id.partition(".")[0]

    def matches(self, pattern: str) -> bool:
        """Whether this is its id, its topic, or a pattern with `*` that fits its id."""
        return pattern == self.topic or fnmatchcase(self.id, pattern)

    def statement_for(self, subject: Any) -> str:
        if self.as_declared is None or not (declared := self.as_declared(subject)):
            return self.statement
        return re.sub("|".join(map(re.escape, declared)), lambda m: declared[m[0]], self.statement)


class CallableClaim(Claim, Generic[P, R]):
    """Calling a claim applies its rule."""

    def __call__(self, *arguments: P.args, **keywords: P.kwargs) -> R:
        outcome: R = self.rule(*arguments, **keywords)
        return outcome


class Registry(Mapping[str, Claim]):
    """Claims by id, in reading order."""

    def __init__(self, claims: Iterable[Claim] = ()) -> None:
        self._claims: dict[str, Claim] = {}
        for each in claims:
            self.add(each)

    def add(self, claim: Claim) -> None:
        if self._claims.setdefault(claim.id, claim) is not claim:
            raise UsageError(f"There is a claim {claim.id} already. Choose another id.")

    def __getitem__(self, claim_id: str) -> Claim:
        return self._claims[claim_id]

    def __len__(self) -> int:
        return len(self._claims)

    def __iter__(self) -> Iterator[str]:
        topics = self.topics
        return iter(sorted(self._claims, key=lambda key: topics.index(self[key].topic)))

    @property
    def topics(self) -> list[str]:
        return list(dict.fromkeys([*TOPICS, *(claim.topic for claim in self._claims.values())]))

    def select(self, patterns: Iterable[str] = ()) -> list[Claim]:
        """The claims that match any of the patterns, or all if there is none."""
        claims = list(self.values())
        chosen: set[Claim] = set()
        for pattern in patterns:
            exact = {self[pattern]} if pattern in self else None  # a run names each of its claims
            matches = exact or {claim for claim in claims if claim.matches(pattern)}
            if not matches:
                advice = suggest(pattern, self if "." in pattern else self.topics)
                raise UsageError(f"No claim matches {pattern!r}. {advice}")
            chosen |= matches
        return [claim for claim in claims if claim in chosen or not chosen]

    def foundations(self, claim: Claim) -> list[Claim]:
        """All that a claim rests on, the deepest first."""
        return list(self._closure(claim, lambda each: each.rests_on, {}))

    def dependencies(self, claim: Claim) -> list[Claim]:
        """All that may bear on a claim: the only verdicts that its property may ask for."""
        return list(self._closure(claim, lambda each: [*each.rests_on, *each.consults], {}))

    def _closure(
        self, claim: Claim, links: Callable[[Claim], Sequence[str]], found: dict[Claim, None]
    ) -> dict[Claim, None]:
        for below in map(self.__getitem__, links(claim)):
            if below not in found:
                self._closure(below, links, found)[below] = None
        return found


CLAIMS = Registry()


def claim(claim_id: str, **details: Any) -> Callable[[Callable[P, R]], CallableClaim[P, R]]:
    """Register the decorated rule. The first paragraph of its docstring is the statement."""

    def register(rule: Callable[P, R]) -> CallableClaim[P, R]:
        statement = " ".join((inspect.getdoc(rule) or "").partition("\n\n")[0].split())
        stated: CallableClaim[P, R] = CallableClaim(claim_id, statement, rule, **details)
        CLAIMS.add(stated)
        return stated

    return register
