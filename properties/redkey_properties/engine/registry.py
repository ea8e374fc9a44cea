"""Which probe tries which claim, for which kind of subject."""

import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from redkey_properties.engine.findings import Finding
from redkey_properties.engine.trial import Trial
from redkey_spec.claim import Claim
from redkey_spec.subjects.base import Subject
from redkey_spec.subjects.signatures import how_to_pass, signature_of

P = TypeVar("P", bound=Callable[[Trial[Any]], Finding])

# What a subject would have to add for a claim to be tried; empty if nothing.
SkipReason = Callable[[Any], str]

_KINDS = (
    *("figures", "models", "original", "parameters", "ports", "attention", "sampling"),
    *("data", "batches", "training"),
)


class Probe(NamedTuple):
    run: Callable[[Trial[Any]], Finding]
    skip_reason: SkipReason
    as_given: bool = False  # whether it is about these very weights, with any that are all zero


# Weak, so that a target's own claim is freed with the target, and its model with it.
_PROBES: WeakKeyDictionary[Claim, dict[type[Subject], Probe]] = WeakKeyDictionary()
_DELEGATES: dict[type[Subject], Callable[[Any], dict[Claim, Probe]]] = {}


def probe(
    claim: Claim, *kinds: type[Subject], needs: SkipReason = lambda _: "", as_given: bool = False
) -> Callable[[P], P]:
    """Make the decorated function the probe of `claim` for these kinds of subject."""

    def register(function: P) -> P:
        found = Probe(function, needs, as_given)
        _PROBES.setdefault(claim, {}).update(dict.fromkeys(kinds, found))
        return function

    return register


def declared(*keywords: str) -> SkipReason:
    """For `needs`: the subject must have been given these keywords."""

    def reason(subject: Subject) -> str:
        missing = [f"`{keyword}=`" for keyword in keywords if getattr(subject, keyword) is None]
        return f"Give the subject {' and '.join(missing)}." if missing else ""

    return reason


def named(function: str, argument: str) -> SkipReason:
    """For `needs`: this function of the subject must name this argument."""

    def reason(subject: Subject) -> str:
        if subject.accepts(function, argument):
            return ""
        advice = f"Let `{function}` take a `{argument}` argument."
        if function not in subject.extras:
            return advice
        signature, given = signature_of(getattr(subject, function)), subject.CALLS[function].given
        return f"{advice} {how_to_pass(argument, signature, given)}".rstrip()

    return reason


def delegate(kind: type[Subject], further: Callable[[Any], dict[Claim, Probe]]) -> None:
    """Subjects of this kind get `further(subject)` too: the probes of a subject that they hold."""
    _DELEGATES[kind] = further


def probes_for(subject: Subject) -> dict[Claim, Probe]:
    for kind in _KINDS:
        import_all(f"redkey_properties.{kind}")
    probes = {
        claim: found
        for claim, by_kind in _PROBES.items()
        for kind, found in by_kind.items()
        if isinstance(subject, kind)
    }
    for kind, further in _DELEGATES.items():
        if isinstance(subject, kind):
            probes |= further(subject)
    return probes


@cache
def import_all(package: str) -> None:
    """Import every module below a package, so that its decorators run."""
    for module in pkgutil.iter_modules(getattr(import_module(package), "__path__", ())):
        if module.name != "hf":  # which would import torch
            import_all(f"{package}.{module.name}")
