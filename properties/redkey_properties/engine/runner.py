"""The one runner behind the library, the command and pytest."""

import traceback
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, chdir, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.engine.findings import (
    Finding,
    Inapplicable,
    Stop,
    errored,
    inconclusive,
    skipped,
)
from redkey_properties.engine.options import Options
from redkey_properties.engine.registry import procedures_for
from redkey_properties.engine.stand_ins import with_stand_ins
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks import compiling
from redkey_properties.subjects.base import Subject
from redkey_properties.subjects.zeros import Zeros
from redkey_spec.claim import Claim, Registry
from redkey_spec.claims import CLAIMS
from redkey_spec.errors import UsageError
from redkey_spec.evidence import Text
from redkey_spec.results import Result, Verdict, few

# Entered around each call of the subject, so that a supervisor can time it.
Watch = Callable[[Claim], AbstractContextManager[Any]]


class SubjectRun:
    """One subject's claims, each tried once, when it is first asked for."""

    def __init__(
        self,
        subject: Subject,
        options: Options,
        name: str = "",
        watch: Watch = nullcontext,
        known: Collection[str] = (),
        registry: Registry = CLAIMS,
    ) -> None:
        """`known` are the ids of the claims that the user lists as known failures."""
        self.subject, self.options = subject, options
        self.name = name or subject.name or type(subject).__name__
        self.results: dict[str, Result] = {}
        self._watch, self._known, self._registry = watch, known, registry
        self._procedures = procedures_for(subject)
        self._findings: dict[Claim, Finding] = {}
        self._measurements: dict[object, Any] = {}
        self._zeros: Callable[[Any], Zeros] = cache(lambda find: find(subject))
        self._cleanup, self._started = ExitStack(), False
        # The selected claims that apply to this kind of subject.
        self.claims = [
            claim for claim in registry.select(options.claims) if claim in self._procedures
        ]

    def run(self) -> list[Result]:
        return [self.result(claim) for claim in self.claims]

    def result(self, claim: Claim) -> Result:
        if claim.id not in self.results:
            if not self._started:
                self._started = True
                compiling.forget()
                self._cleanup.callback(compiling.forget)
            found = self._findings[claim] = self._decide(claim)
            is_its_kind = claim in self._procedures
            self.results[claim.id] = Result(
                self.name,
                claim.id,
                found.verdict,
                found.message,
                found.notes,
                found.evidence,
                found.variant,
                statement=claim.statement_for(self.subject) if is_its_kind else claim.statement,
                source=claim.source,
                coverage=found.coverage,
                is_slip=found.is_slip,
                applies=found.applies,
                causes=found.causes,
                module=found.module,
            )
            if all(selected.id in self.results for selected in self.claims):
                self._cleanup.close()
        return self.results[claim.id]

    def _finding(self, claim: Claim) -> Finding:
        """A result that an earlier worker settled has lost all but its verdict."""
        result = self.result(claim)
        return self._findings.get(claim) or Finding(result.verdict, result.message)

    def _decide(self, claim: Claim) -> Finding:
        if claim not in self._procedures:
            return skipped(Inapplicable("This claim is about another kind of subject."))
        ruled_out = self.subject.cannot.get(claim.id) or self.subject.cannot.get(claim.topic)
        if reason := ruled_out or self._procedures[claim].skip_reason(self.subject):
            return skipped(reason)
        beneath = {below: self._finding(below) for below in self._registry.foundations(claim)}
        known = [below for below in beneath if below.id in self._known]
        avoided = {
            below: beneath[below].smallest
            for below in known
            if below.id not in claim.despite and beneath[below].smallest is not None
        }
        harmless = {*avoided, *(below for below in known if below.id in claim.despite)}
        verdicts = {below: beneath[below].verdict for below in beneath if below not in harmless}
        for below, verdict in verdicts.items():
            if verdict is Verdict.FAIL:
                return inconclusive(f"It rests on {below.id}, which failed.")
        # A subject that raised on some input may still answer this claim's, so try it.
        finding = self._try(self.trial(claim, avoided))
        if avoided and finding.verdict.broken and finding.smallest is None:
            # Only a search keeps clear of the known failure, and this was found outside one.
            return inconclusive(f"It rests on {next(iter(avoided)).id}, which failed.")
        for below, verdict in verdicts.items():
            if verdict is finding.verdict is Verdict.ERROR:
                return inconclusive(f"It ended in an error, as {below.id} did.")
        return finding

    def trial(self, claim: Claim, avoided: dict[Claim, Any]) -> Trial[Any]:
        dependencies = self._registry.dependencies(claim)

        def finding_of(other: Claim) -> Finding:
            if other not in dependencies:
                raise LookupError(f"{claim.id} neither rests on {other.id} nor consults it.")
            return self._finding(other)

        return Trial(
            self.subject,
            claim,
            self.options,
            stream=claim.id,
            dependencies=dependencies,
            finding=finding_of,
            avoided=avoided,
            watch=partial(self._watch, claim),
            measurements=self._measurements,
            cleanup=self._cleanup,
        )

    def _try(self, trial: Trial[Any]) -> Finding:
        """Weights are filled for one claim at a time, since the user's code runs in between."""
        with (zeros := self._zeros(self._procedures[trial.claim].zeros)).filled():
            finding = self._guarded(trial)
        if zeros.fixed and finding.verdict is Verdict.PASS:
            untried = f"What lies behind the zeros of {few(zeros.fixed, 2)} was not tried."
            finding = replace(finding, coverage=f"{finding.coverage} {untried}".lstrip())
        if not zeros:
            return finding
        return finding.plus(note=f"While claims were tried, {zeros} had random values.")

    def _guarded(self, trial: Trial[Any]) -> Finding:
        try:
            # NaN and overflow are for the judges, and the subject may change folder.
            with frameworks.seeded(trial.seed), np.errstate(all="ignore"), chdir(Path.cwd()):
                return with_stand_ins(self._procedures[trial.claim].run, trial)
        except Stop as stop:
            return stop.finding
        except UsageError:
            raise
        except Exception:
            message = "redkey itself failed on this subject's output. Please report this."
            return errored(message, Text(traceback.format_exc()))
