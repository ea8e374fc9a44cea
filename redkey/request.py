"""What the user asked for. The library, the command and pytest all start here."""

import json
import os
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, Self

from redkey import expectations, naming, targets
from redkey.cases import Case, Entry
from redkey.cautions import warn_of_slips
from redkey.environment import recorded
from redkey.python_targets import as_subjects
from redkey.targets import Found
from redkey_properties.engine.options import Options
from redkey_properties.engine.runner import SubjectRun, Watch
from redkey_reports.report import Report
from redkey_spec.errors import UsageError
from redkey_spec.results import Result, Verdict
from redkey_spec.subjects.base import Subject

Subjects = (
    Subject | Iterable[Subject] | Callable[[], Subject | Iterable[Subject]] | str | os.PathLike[str]
)


@dataclass(frozen=True)
class Request:
    options: Options
    expected: expectations.Expectations
    expect: str | dict[str, str] | None = None  # where `expected` came from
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
        options, expected = Options(seed, profile, patterns), expectations.read(expect)
        if expect is not None:
            expect = dict(expect) if isinstance(expect, Mapping) else os.fspath(expect)
        return cls(options, expected, expect, **rest)

    def load(
        self,
        given: Sequence[Subjects],
        watch: Watch = nullcontext,
        announce: Callable[[str], None] = lambda target: None,
        lost: Mapping[str, str] | None = None,
    ) -> tuple[list[Case], dict[str, str]]:
        """Every subject, so that wrong use shows before any long work, and why any target failed.

        Each target is announced before it loads. The `lost` ones have failed before, and say why.
        """
        items = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in given]
        if any(isinstance(item, str) and not item.strip() for item in items):
            raise UsageError(targets.EMPTY)
        loader, unloaded = targets.Loader(self.loading), dict(lost or {})
        found = [] if items else loader.reference()
        for item in items:
            if not isinstance(item, str):
                found += [Found(subject) for subject in as_subjects(item, "The argument")]
            elif item not in unloaded:
                announce(item)
                try:
                    found += loader.load(item)
                except UsageError as error:
                    unloaded[item] = str(error)
        cases = self._cases(found, watch, partial=bool(unloaded))
        if not any(case.claims for case in cases):
            chosen = ", ".join(self.options.claims)
            unfit = f"No claim in {chosen} is about this kind of subject."
            raise UsageError("\n".join(unloaded.values()) or unfit)
        return cases, unloaded

    def _cases(self, found: list[Found], watch: Watch, partial: bool) -> list[Case]:
        listed = list(dict.fromkeys(heading for heading, _ in self.expected if heading))
        headings = naming.headings(found, listed, partial)
        cases = []
        for one, name, own in zip(found, naming.names(found), headings, strict=True):
            reasons = expectations.reasons(self.expected, own)
            with one.active():
                warn_of_slips(one.subject, name)
                subject_run = SubjectRun(one.subject, self.options, name, watch, set(reasons))
            claims = tuple(claim.id for claim in subject_run.claims)
            again = self._again(_targets_to_repeat(one, found, listed))
            cases.append(Case(Entry(name, claims, reasons, again), subject_run, one.active))
        return cases

    def _again(self, given: list[str] | None) -> tuple[str, str]:
        """The command or call that repeats a claim: the text before its id, and after."""
        seed, profile = self.options.seed, self.options.profile
        if given is None or isinstance(self.expect, dict):
            keywords: dict[str, Any] = {"seed": seed}
            if profile != "default":
                keywords["profile"] = profile
            if self.expect:
                keywords["expect"] = self.expect
            arguments = "".join(f"{t!r}, " for t in given) if given is not None else "subject, "
            rest = ", ".join(f"{keyword}={value!r}" for keyword, value in keywords.items())
            return f"redkey.check({arguments}claims='", f"', {rest})"
        words = ["--seed", str(seed)]
        if profile != "default":
            words += ["--profile", profile]
        if self.expect:
            words += ["--expect", self.expect]
        if self.loading.tiny:
            words.append("--tiny")
        if self.loading.trust_code:
            words.append("--trust-code")
        if self.loading.timeout != targets.Loading.timeout:
            words += ["--timeout", f"{self.loading.timeout:g}"]
        for keyword, value in self.loading.declared.items():
            words += ["--declare", f"{keyword}={json.dumps(value)}"]
        return f"{shlex.join(['redkey', 'check', *given])} --claim ", f" {shlex.join(words)}"

    def report(self, subjects: Iterable[str], results: Iterable[Result], **fields: Any) -> Report:
        """`subjects` are the names of those whose claims have all been settled."""
        results = tuple(results)
        tried = {result.subject for result in results if result.verdict is not Verdict.SKIPPED}
        return recorded(
            results=results,
            seed=self.options.seed,
            profile=self.options.profile,
            strict=self.strict,
            untried=tuple(name for name in subjects if self.options.claims and name not in tried),
            **fields,
        )


def _targets_to_repeat(one: Found, found: list[Found], listed: list[str]) -> list[str] | None:
    """The subject's own target, and any whose subjects decide what a listed heading means."""
    if one.target is None:
        return None
    shared = {one.subject.name, one.variable} & {heading.partition(" #")[0] for heading in listed}
    needed = [each for each in found if each is one or shared & {each.subject.name, each.variable}]
    return list(dict.fromkeys(each.target for each in needed if each.target))
