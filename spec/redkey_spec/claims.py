"""What a claim is, and the list of them all."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from importlib import import_module

import redkey_spec
from redkey_spec.errors import UsageError, suggest

# In reading order: what later topics rest on comes first.
TOPICS = (
    *("output", "determinism", "causal", "bidirectional", "cross", "padding", "batch", "packing"),
    *("positions", "segments", "cache", "generation", "parameters", "numerics"),
    *("mlm", "nsp", "clm", "span", "denoise", "loss", "gradients"),
)


@dataclass(frozen=True, eq=False)
class Claim:
    """One published statement about an implementation. Its id is public and stable."""

    id: str
    statement: str
    source: str
    # If one of these fails, this claim is inconclusive: one cause should raise one alarm.
    rests_on: tuple["Claim", ...] = ()
    # Those beneath it whose failure, once the user lists it as known, leaves this one decidable.
    despite: tuple["Claim", ...] = ()
    # Legitimate departures from the documents, by name.
    variants: Mapping[str, str] = field(default_factory=dict)
    # Computes the figures that the claim stands for, as lines for `redkey spec` to show.
    figures: Callable[[], list[str]] = list

    @property
    def topic(self) -> str:
        return self.id.partition(".")[0]


@cache
def all_claims() -> dict[str, Claim]:
    """Every claim that a module of the spec defines, by id, in reading order."""
    names = (module.name for module in pkgutil.walk_packages(redkey_spec.__path__, "redkey_spec."))
    found = [item for name in names for item in vars(import_module(name)).values()]
    claims = dict.fromkeys(_with_foundations(item for item in found if isinstance(item, Claim)))
    return {claim.id: claim for claim in sorted(claims, key=lambda c: TOPICS.index(c.topic))}


def _with_foundations(claims: Iterable[Claim]) -> Iterable[Claim]:
    for claim in claims:
        yield from _with_foundations(claim.rests_on)
        yield claim


def select(patterns: Iterable[str] = ()) -> list[Claim]:
    """The claims that match an id, a topic or a pattern with `*`. No pattern selects them all."""
    claims = all_claims().values()
    chosen: set[Claim] = set()
    for pattern in patterns:
        matches = {c for c in claims if pattern == c.topic or fnmatchcase(c.id, pattern)}
        if not matches:
            advice = suggest(pattern, all_claims() if "." in pattern else TOPICS)
            raise UsageError(f"No claim matches {pattern!r}. {advice}")
        chosen |= matches
    return [claim for claim in claims if claim in chosen or not chosen]
