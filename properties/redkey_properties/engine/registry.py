"""Which properties try which claim, on which kind of subject."""

import pkgutil
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from redkey_properties.engine.findings import Finding
from redkey_properties.engine.properties import Body, Property
from redkey_properties.engine.slips import with_slips
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.signatures import how_to_pass, signature_of
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.zeros import Zeros
from redkey_spec.claim import Claim
from redkey_spec.results import Verdict

# What a subject would have to add for a claim to be tried; empty if nothing.
SkipReason = Callable[[Any], str]

_KINDS = (
    *("figures", "models", "original", "parameters", "ports", "attention", "sampling"),
    *("operations", "tokenizing", "texts", "serving"),
    *("data", "losses", "training"),
)


class Procedure(NamedTuple):
    """How one claim is tried on one kind of subject."""

    run: Callable[[Trial[Any]], Finding]
    skip_reason: SkipReason
    zeros: Callable[[Any], Zeros] = Zeros.of  # of a subject: the weights that get random values


# Weak, so that a target's own claim is freed with the target, and its model with it.
_PROCEDURES: WeakKeyDictionary[Claim, dict[type[Subject], Procedure]] = WeakKeyDictionary()
_PROPERTIES: WeakKeyDictionary[
    Claim, list[tuple[tuple[type[Subject], ...], Property, SkipReason]]
] = WeakKeyDictionary()
_DELEGATES: dict[type[Subject], Callable[[Any], dict[Claim, Procedure]]] = {}


def holds(
    claim: Claim,
    *kinds: type[Subject],
    needs: SkipReason = lambda _: "",
    zeros: Callable[[Any], Zeros] = Zeros.of,
    **hooks: Any,
) -> Callable[[Property | Body], Property]:
    """Try `claim` on these kinds of subject by the decorated property. `hooks` are its fields.

    A claim may have several properties. The first says what the claim `needs`, and any other is
    left out where its own needs are not met.
    """

    def register(decorated: Property | Body) -> Property:
        plain = decorated if isinstance(decorated, Property) else Property(decorated)
        _PROPERTIES.setdefault(claim, []).append((kinds, replace(plain, **hooks), needs))
        first = _PROCEDURES.setdefault(claim, {})
        for kind in kinds:
            if not any(issubclass(kind, earlier) for earlier in first):
                first[kind] = Procedure(_try_all, needs, zeros)
        return plain

    return register


def _try_all(trial: Trial[Any]) -> Finding:
    """The first failure; or else the first doubt, variant or pass, with what the others add."""
    findings = []
    for kinds, property, needs in _PROPERTIES[trial.claim]:
        if not isinstance(trial.subject, kinds) or needs(trial.subject):
            continue
        findings.append(with_slips(property, trial))
        if findings[-1].verdict.broken or findings[0].verdict is Verdict.SKIPPED:
            return findings[-1]
    for finding in findings:
        if finding.verdict is Verdict.INCONCLUSIVE:
            return finding
    held = [finding for finding in findings if finding.verdict.held]
    leading = next((finding for finding in held if finding.variant), held[0])
    return replace(
        leading,
        message=" ".join(filter(None, (finding.message for finding in held))),
        evidence=tuple(each for finding in held for each in finding.evidence),
        coverage=" ".join(filter(None, dict.fromkeys(finding.coverage for finding in held))),
    )


def properties_of(subject: Subject) -> list[tuple[Claim, Property]]:
    """Those of every claim, for a subject that can be read only once."""
    return [
        (claim, property)
        for claim, listed in _PROPERTIES.items()
        for kinds, property, needs in listed
        if isinstance(subject, kinds) and not needs(subject)
    ]


def declared(*keywords: str) -> SkipReason:
    """For `needs`: the subject must have been given these keywords."""

    def reason(subject: Subject) -> str:
        missing = [f"`{keyword}=`" for keyword in keywords if getattr(subject, keyword) is None]
        return f"Give the subject {' and '.join(missing)}." if missing else ""

    return reason


def has_an_original(subject: Any) -> str:
    """For `needs`."""
    return "" if subject.against else "Name its original: `--against TARGET`, or `against=`."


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


def delegate(kind: type[Subject], further: Callable[[Any], dict[Claim, Procedure]]) -> None:
    """Subjects of this kind get `further(subject)` too: the claims of a subject that they hold."""
    _DELEGATES[kind] = further


def procedures_for(subject: Subject) -> dict[Claim, Procedure]:
    for package in _KINDS:
        import_all(f"redkey_properties.{package}")
    procedures = {
        claim: found
        for claim, by_kind in _PROCEDURES.items()
        for kind, found in by_kind.items()
        if isinstance(subject, kind)
    }
    for kind, further in _DELEGATES.items():
        if isinstance(subject, kind):
            procedures |= further(subject)
    return procedures


@cache
def import_all(package: str) -> None:
    """Import every module below a package, so that its decorators run."""
    for module in pkgutil.iter_modules(getattr(import_module(package), "__path__", ())):
        if module.name != "hf":  # which would import torch
            import_all(f"{package}.{module.name}")
