"""What the user asked for. The library, the command and pytest all start here."""

import json
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

from redkey import expectations, targets
from redkey.environment import recorded
from redkey_properties.runner import Examination, Options, Watch
from redkey_reports.report import Report
from redkey_spec.claims import Claim
from redkey_spec.errors import UsageError
from redkey_spec.results import Result
from redkey_spec.subject import Subject

Subjects = Subject | Iterable[Subject] | Callable[[], Subject | Iterable[Subject]] | str


@dataclass(frozen=True)
class Request:
    options: Options
    expected: expectations.Expectations
    strict: bool = False
    loading: targets.Loading = field(default_factory=targets.Loading)

    @classmethod
    def of(
        cls,
        seed: int,
        profile: str,
        claims: str | Iterable[str],
        expect: expectations.Source,
        **rest: Any,
    ) -> Self:
        patterns = (claims,) if isinstance(claims, str) else tuple(claims)
        return cls(Options(seed, profile, patterns), expectations.read(expect), **rest)

    def cases(self, given: Sequence[Subjects], watch: Watch = nullcontext) -> list["Case"]:
        """Load every subject, so that wrong use shows before any long work."""
        found: list[tuple[Subject, str | None]] = []
        for item in given or [targets.REFERENCE]:
            if isinstance(item, str):
                found += [(subject, item) for subject in targets.load(item, self.loading)]
            else:
                found += [(subject, None) for subject in targets.as_subjects(item, "The argument")]
        names = targets.unique(s.name or target or type(s).__name__ for s, target in found)
        cases = []
        for name, (subject, target) in zip(names, found, strict=True):
            known = {claim for whose, claim in self.expected if whose in ("", name)}
            cases.append(Case(self, Examination(subject, self.options, name, watch, known), target))
        if not any(case.claims for case in cases):
            chosen = ", ".join(self.options.claims)
            raise UsageError(f"No claim in {chosen} is about this kind of subject.")
        return cases

    def finish(self, result: Result, target: str | None) -> Result:
        """Say how to repeat a result, and mark it if it is a known failure."""
        again = self._call(result.claim) if target is None else self._command(result.claim, target)
        return expectations.mark(replace(result, again=again), self.expected)

    def _call(self, claim: str) -> str:
        seed, profile = self.options.seed, self.options.profile
        extra = f", profile={profile!r}" * (profile != "default")
        return f"redkey.check(subject, claims={claim!r}, seed={seed}{extra})"

    def _command(self, claim: str, target: str) -> str:
        words = ["redkey", "check", *[target] * bool(target), "--claim", claim]
        words += ["--seed", str(self.options.seed)]
        words += ["--profile", self.options.profile] * (self.options.profile != "default")
        words += ["--tiny"] * self.loading.tiny + ["--trust-code"] * self.loading.trust_code
        timeout = self.loading.timeout
        words += ["--timeout", f"{timeout:g}"] * (timeout != targets.Loading.timeout)
        for keyword, value in self.loading.declared.items():
            words += ["--declare", f"{keyword}={json.dumps(value)}"]
        return shlex.join(words)

    def report(self, results: Iterable[Result], complete: bool = True) -> Report:
        return recorded(
            results=tuple(results),
            seed=self.options.seed,
            profile=self.options.profile,
            strict=self.strict,
            complete=complete,
        )


@dataclass(frozen=True)
class Case:
    """One subject of a request."""

    request: Request
    examination: Examination
    target: str | None  # None if the subject was handed over in code

    @property
    def name(self) -> str:
        return self.examination.name

    @property
    def claims(self) -> list[Claim]:
        return self.examination.claims

    def result(self, claim: Claim) -> Result:
        return self.request.finish(self.examination.result(claim), self.target)
