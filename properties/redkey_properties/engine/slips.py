"""Slips in an adapter: failures that a changed keyword is shown to mend."""

import json
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from inspect import Parameter, Signature
from operator import itemgetter
from typing import Any, NamedTuple

from redkey_properties.engine.findings import Finding, Stop
from redkey_properties.engine.properties import Property
from redkey_properties.engine.search import Search
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks.signatures import signature_of
from redkey_properties.subjects.base import Function, Subject
from redkey_spec.evidence import Text
from redkey_spec.results import Verdict

_TAKES = {"torch": "torch tensors", "numpy": "NumPy arrays"}


class Expression(NamedTuple):
    """What a user would write, beside what computes it from the names in scope."""

    source: str
    value: Callable[[Mapping[str, Any]], Any]

    def then(self, form: str, step: Callable[[Any], Any]) -> "Expression":
        """`form` has a % where this expression goes."""
        return Expression(form.replace("%", self.source), lambda names: step(self.value(names)))


class Wrapper(NamedTuple):
    source: str
    around: Callable[[Function], Function]


class Mend(NamedTuple):
    """What may be amiss with one of a subject's functions, and what would mend it."""

    function: str
    habits: tuple[str, ...] = ()  # each reads on from the function's name
    wrapper: Wrapper | None = None  # what takes its place
    arrays: str = ""
    pad_id: int | None = None
    wrapped: Any = None  # what the wrapper calls, if not the function itself
    choices: tuple["Mend", ...] = ()  # that all fit, if only the user can tell which is right

    @property
    def declared(self) -> dict[str, Any]:
        facts = {"arrays": self.arrays or None, "pad_id": self.pad_id}
        return {keyword: value for keyword, value in facts.items() if value is not None}

    @property
    def line(self) -> str:
        wrapper = [f"{self.function}={self.wrapper.source}"] if self.wrapper else []
        facts = [f"{keyword}={json.dumps(value)}" for keyword, value in self.declared.items()]
        return ", ".join(wrapper + facts)

    def applied(self, trial: Trial[Any]) -> Trial[Any]:
        subject, changes = trial.subject, self.declared
        if self.wrapper:
            function = getattr(subject, self.function) if self.wrapped is None else self.wrapped
            changes[self.function] = self.wrapper.around(function)
        return trial.for_subject(replace(subject, **changes))

    def named_in(self, broken: Finding) -> Finding:
        advice = "This mends it:"
        if self.choices:
            advice = "Several outputs fit. Pick the model's final output, as no other is checked:"
        message = f"A slip in the adapter: {self.function} {' and '.join(self.habits)}. {advice}"
        lines = Text("\n".join(mend.line for mend in self.choices or [self]))
        what = "the function that you gave" if self.wrapped is None else "your torch module"
        legend = [f"`{_called(self.function)}` stands for {what}."] if self.wrapper else []
        notes = *legend, f"As it is: {broken.message}"
        return Finding(Verdict.FAIL, message, notes, (lines,), is_slip=True)


def with_slips(property: Property, trial: Trial[Any]) -> Finding:
    finding = _outcome(property, trial)
    if finding.verdict.broken:
        with warnings.catch_warnings(action="ignore"):  # of calls that the user never wrote
            mends: Iterable[Mend] = property.mends(trial)
            for mend in mends:
                if (
                    mend.line
                    and _outcome(property.proof or property, mend.applied(trial)).verdict.held
                ):
                    return mend.named_in(finding)
    return finding


def _outcome(property: Property, trial: Trial[Any]) -> Finding:
    try:
        return Search(property, trial).run()
    except Stop as stop:
        return stop.finding


def in_each_framework(subject: Subject, function: str) -> list[Mend]:
    """The function as it is, and then with the other arrays that it may take."""
    others = [kind for kind in _TAKES if kind != subject.arrays and kind in sys.modules]
    changed = (Mend(function, (f"takes {_TAKES[kind]}",), arrays=kind) for kind in others)
    return [Mend(function), *changed]


def argument(name: str) -> Expression:
    return Expression(name, itemgetter(name))


def call_of(subject: Subject, function: str, *given: Expression, **named: Expression) -> Expression:
    """A call of the user's function, which passes on the arguments that it names."""
    given = given or tuple(map(argument, subject.CALLS[function].given))
    named |= {name: argument(name) for name in subject.extras[function] if name not in named}
    sources = *(each.source for each in given), *(f"{n}={x.source}" for n, x in named.items())

    def value(names: Mapping[str, Any]) -> Any:
        keywords = {name: each.value(names) for name, each in named.items()}
        return names[_called(function)](*(each.value(names) for each in given), **keywords)

    return Expression(f"{_called(function)}({', '.join(sources)})", value)


def lambda_for(
    subject: Subject, function: str, body: Expression, with_defaults: bool = True
) -> Wrapper:
    """A lambda that names the same arguments as the function, so that no claim is lost."""
    own, names = signature_of(getattr(subject, function)), list(subject.extras[function])
    optional = [name for name in names if own and own.parameters[name].default is None]
    optional = optional if with_defaults else []
    needed = [*subject.CALLS[function].given, *(name for name in names if name not in optional)]
    kind = Parameter.POSITIONAL_OR_KEYWORD
    signature = Signature(
        [
            *(Parameter(n, kind) for n in needed),
            *(Parameter(n, kind, default=None) for n in optional),
        ]
    )

    def around(inner: Function) -> Function:
        def wrapper(*given: Any, **named: Any) -> Any:
            bound = signature.bind(*given, **named)
            bound.apply_defaults()
            return body.value({**bound.arguments, _called(function): inner})

        vars(wrapper)["__signature__"] = signature
        return wrapper

    return Wrapper(f"lambda {str(signature)[1:-1]}: {body.source}", around)


def _called(function: str) -> str:
    """What a wrapper calls the user's function."""
    return "model" if function == "forward" else function
