"""Recognising how a subject turns a rate, such as 15%, into a count for each row."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from redkey_properties.engine.findings import Finding
from redkey_properties.engine.judges import judged
from redkey_properties.engine.statistics import ALPHA
from redkey_spec.relations import Exact, Share
from redkey_spec.results import Verdict
from redkey_spec.row_counts import COUNT_VARIANTS, Count

Rule = Callable[[Count], Iterable[Exact | Share]]


def first_that_fits(ways: Iterable[Count], rule: Rule, alpha: float = ALPHA) -> Count | None:
    """A subject fails only if every way is rejected, so each gets all of alpha."""
    return next((count for count in ways if not judged(rule(count), alpha).verdict.broken), None)


def naming(count: Count | None, held: Finding) -> Finding:
    if count is None:
        return held
    named = replace(held, message=f"Count: {count}. {held.message}")
    key = count.way.replace(" ", "_")
    return replace(named, verdict=Verdict.VARIANT, variant=key) if key in COUNT_VARIANTS else named
