"""Which probe tries which claim, for which kind of subject."""

import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from redkey_properties.findings import Finding
from redkey_properties.trial import Trial
from redkey_spec.claims import Claim
from redkey_spec.model_subjects import EncoderDecoder
from redkey_spec.signatures import how_to_pass, signature_of
from redkey_spec.subject import Subject

P = TypeVar("P", bound=Callable[[Trial[Any]], Finding])

# What a subject would have to add for a claim to be tried; empty if nothing.
Lack = Callable[[Any], str]


class Probe(NamedTuple):
    run: Callable[[Trial[Any]], Finding]
    lack: Lack


_PROBES: dict[tuple[Claim, type[Subject]], Probe] = {}


def probe(claim: Claim, *kinds: type[Subject], needs: Lack = lambda _: "") -> Callable[[P], P]:
    """Make the decorated function the probe of `claim` for these kinds of subject."""

    def register(function: P) -> P:
        _PROBES.update({(claim, kind): Probe(function, needs) for kind in kinds})
        return function

    return register


def declared(*keywords: str) -> Lack:
    """For `needs`: the subject must have been given these keywords."""

    def lack(subject: Subject) -> str:
        missing = [f"`{keyword}=`" for keyword in keywords if getattr(subject, keyword) is None]
        return f"Give the subject {' and '.join(missing)}." if missing else ""

    return lack


def declared_with_start(function: str) -> Lack:
    """For `needs`: this function, and the token that an encoder-decoder starts it from."""

    def lack(subject: Subject) -> str:
        return declared(function, *["start_id"] * isinstance(subject, EncoderDecoder))(subject)

    return lack


def named(function: str, argument: str) -> Lack:
    """For `needs`: this function of the subject must name this argument."""

    def lack(subject: Subject) -> str:
        if subject.names(function, argument):
            return ""
        advice = f"Let `{function}` take a `{argument}` argument."
        if function not in subject.extras:
            return advice
        signature, given = signature_of(getattr(subject, function)), subject.CALLS[function].given
        return f"{advice} {how_to_pass(argument, signature, given)}".rstrip()

    return lack


def probes_for(kind: type[Subject]) -> dict[Claim, Probe]:
    import_all("redkey_properties.probes")
    return {claim: found for (claim, base), found in _PROBES.items() if issubclass(kind, base)}


@cache
def import_all(package: str) -> None:
    """Import every module below a package, so that its decorators run."""
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        import_module(module.name)
