"""Slips in an adapter: failures that a changed keyword is shown to mend."""

import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps
from typing import Any, NamedTuple

from redkey_properties.engine.findings import Finding, Stop, failed
from redkey_properties.engine.trial import Trial
from redkey_spec.evidence import Text
from redkey_spec.subjects.base import Subject
from redkey_spec.subjects.signatures import signature_of

Attempt = Callable[[Trial[Any]], Finding]

_TAKES = {"torch": "torch tensors", "numpy": "NumPy arrays"}


class Mend(NamedTuple):
    """What may be amiss with one of a subject's functions, and what would mend it."""

    function: str
    habits: tuple[str, ...] = ()  # each reads on from the function's name
    wrapper: str = ""  # the source of what takes its place
    arrays: str = ""
    wrapped: Any = None  # what the wrapper calls, if not the function itself
    choices: tuple[str, ...] = ()  # wrappers that all fit, if only the user can tell which is right

    @property
    def line(self) -> str:
        wrapper = f"{self.function}={self.wrapper}" if self.wrapper else ""
        return ", ".join(filter(None, (wrapper, self.arrays and f'arrays="{self.arrays}"')))

    def applied(self, trial: Trial[Any]) -> Trial[Any]:
        """The line itself is run, so that what is printed is what was tried."""
        subject = trial.subject
        names = {name: sys.modules.get(name) for name in ("torch", "redkey")}
        function = getattr(subject, self.function) if self.wrapped is None else self.wrapped
        names |= {"np": sys.modules["numpy"], called(self.function): function}
        return trial.for_subject(replace(subject, **eval(f"dict({self.line})", names)))

    def finding(self, failure: Finding) -> Finding:
        advice, lines = "This mends it:", [self.line]
        if self.choices:
            advice = "Several outputs fit. Pick the model's final output, as no other is checked:"
            lines = [self._replace(wrapper=wrapper).line for wrapper in self.choices]
        message = f"A slip in the adapter: {self.function} {' and '.join(self.habits)}. {advice}"
        name = called(self.function)
        what = "the function that you gave" if self.wrapped is None else "your torch module"
        legend = f"`{name}` stands for {what}." if self.wrapper else ""
        notes = [legend, f"As it is: {failure.message}"]
        return replace(failed(message, Text("\n".join(lines)), notes=notes), is_slip=True)


def called(function: str) -> str:
    """What a wrapper calls the user's function."""
    return "model" if function == "forward" else function


def in_each_framework(subject: Subject, function: str) -> list[Mend]:
    """The function as it is, and then with the other arrays that it may take."""
    others = [kind for kind in _TAKES if kind != subject.arrays and kind in sys.modules]
    changed = (Mend(function, (f"takes {_TAKES[kind]}",), arrays=kind) for kind in others)
    return [Mend(function), *changed]


def lambda_for(subject: Subject, function: str, body: str) -> str:
    """A lambda that names the same arguments as the function, so that no claim is lost."""
    signature, names = signature_of(getattr(subject, function)), list(subject.extras[function])
    optional = [name for name in names if signature and signature.parameters[name].default is None]
    needed = [name for name in names if name not in optional]
    arguments = [*subject.CALLS[function].given, *needed, *(f"{name}=None" for name in optional)]
    return f"lambda {', '.join(arguments)}: {body}"


def call_of(subject: Subject, function: str, *given: str) -> str:
    """A call that passes on the arguments that the function names."""
    arguments = given or subject.CALLS[function].given
    named = (f"{name}={name}" for name in subject.extras[function])
    return f"{called(function)}({', '.join([*arguments, *named])})"


def outcome(attempt: Attempt, trial: Trial[Any]) -> Finding:
    try:
        return attempt(trial)
    except Stop as stop:
        return stop.finding


def naming_slips(
    mends: Callable[[Trial[Any]], Iterable[Mend]], proof: Attempt | None = None
) -> Callable[[Attempt], Attempt]:
    """For a probe: its failure is a slip if, with one of the mends, `proof` holds.

    By default that is the probe itself. `mends` must offer none for a subject that answers
    ordinary calls well: a fault on some inputs is not the adapter's.
    """

    def decorate(probe: Attempt) -> Attempt:
        @wraps(probe)
        def run(trial: Trial[Any]) -> Finding:
            finding = outcome(probe, trial)
            if not finding.verdict.broken:
                return finding
            with warnings.catch_warnings(action="ignore"):  # of calls that the user never wrote
                for mend in mends(trial):
                    if mend.line and outcome(proof or probe, mend.applied(trial)).verdict.held:
                        return mend.finding(finding)
            return finding

        return run

    return decorate
