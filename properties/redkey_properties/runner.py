"""The one runner behind the library, the command and pytest."""

import traceback
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack, chdir, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.cautions import warn_of_slips
from redkey_properties.findings import Finding, Stop, errored, inconclusive, skipped
from redkey_properties.ports.loading import black_box_probes
from redkey_properties.registry import probes_for
from redkey_properties.trial import Trial
from redkey_spec.claims import Claim, select
from redkey_spec.errors import UsageError, suggest
from redkey_spec.evidence import Text
from redkey_spec.port_subject import Port
from redkey_spec.results import Result, Verdict
from redkey_spec.subject import Subject

PROFILES = ("quick", "default", "thorough")

# Entered around each call of the subject, so that a supervisor can time it.
Watch = Callable[[Claim], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Options:
    seed: int = 0
    profile: str = "default"
    claims: tuple[str, ...] = ()  # ids, topics or patterns; none means all

    def __post_init__(self) -> None:
        if self.profile not in PROFILES:
            advice = suggest(str(self.profile), PROFILES)
            raise UsageError(f"There is no profile {self.profile!r}. {advice}")
        if not isinstance(self.seed, int):
            raise UsageError(f"The seed must be a whole number, not {self.seed!r}.")
        select(self.claims)  # refuses a pattern that matches nothing


class Examination:
    """One subject's claims, each tried once, when it is first asked for."""

    def __init__(
        self,
        subject: Subject,
        options: Options,
        name: str = "",
        watch: Watch = nullcontext,
        known: Collection[str] = (),
    ) -> None:
        """`known` are the ids of the claims that the user lists as known failures."""
        self.subject = subject
        self.name = name or subject.name or type(subject).__name__
        self.options = options
        self.watch = watch
        self.known = known
        self.results: dict[str, Result] = {}
        self._findings: dict[Claim, Finding] = {}
        self.measurements: dict[object, Any] = {}
        self._cleanup = ExitStack()  # what must last until every claim is settled
        self._probes = probes_for(type(subject))
        if isinstance(subject, Port):
            self._probes |= black_box_probes(subject, self._cleanup)
        warn_of_slips(subject, self.name)

    @property
    def claims(self) -> list[Claim]:
        """The selected claims that apply to this kind of subject."""
        return [claim for claim in select(self.options.claims) if claim in self._probes]

    def run(self) -> list[Result]:
        return [self.result(claim) for claim in self.claims]

    def result(self, claim: Claim) -> Result:
        if claim.id not in self.results:
            found = self._findings[claim] = self._decide(claim)
            self.results[claim.id] = Result(
                self.name,
                claim.id,
                found.verdict,
                found.message,
                found.notes,
                found.evidence,
                found.variant,
            )
            if all(selected.id in self.results for selected in self.claims):
                self._cleanup.close()
        return self.results[claim.id]

    def finding(self, claim: Claim) -> Finding:
        """A result that an earlier worker settled has lost all but its verdict."""
        result = self.result(claim)
        return self._findings.get(claim) or Finding(result.verdict, result.message)

    def avoided(self, claim: Claim) -> dict[Claim, Any]:
        """The known failures beneath a claim that begin at some input, with that input."""
        return {
            below: smallest
            for below in _foundations(claim)
            if below.id in self.known and below not in claim.despite
            if (smallest := self.finding(below).smallest) is not None
        }

    def _decide(self, claim: Claim) -> Finding:
        if claim not in self._probes:
            return skipped("This claim is about another kind of subject.")
        if lack := self._probes[claim].lack(self.subject):
            return skipped(lack)
        verdicts = {below: self.result(below).verdict for below in _foundations(claim)}
        avoided = self.avoided(claim)
        harmless = {*avoided, *(below for below in claim.despite if below.id in self.known)}
        for below, verdict in verdicts.items():
            if verdict is Verdict.FAIL and below not in harmless:
                return inconclusive(f"It rests on {below.id}, which failed.")
        # A subject that raised on some input may still answer this claim's, so try it.
        finding = self._try(claim)
        if avoided and finding.verdict.broken and finding.smallest is None:
            # Only a search keeps clear of the known failure, and this was found outside one.
            return inconclusive(f"It rests on {next(iter(avoided)).id}, which failed.")
        for below, verdict in verdicts.items():
            if verdict is finding.verdict is Verdict.ERROR and below not in harmless:
                return inconclusive(f"The subject raised here too, as in {below.id}.")
        return finding

    def _try(self, claim: Claim) -> Finding:
        trial = Trial(self, self.subject, claim, claim.id)
        try:
            # Probes judge NaN and overflow themselves, and the subject may change folder.
            with frameworks.seeded(trial.seed), np.errstate(all="ignore"), chdir(Path.cwd()):
                return self._probes[claim].run(trial)
        except Stop as stop:
            return stop.finding
        except UsageError:
            raise
        except Exception:
            message = "redkey itself failed on this subject's output. Please report this."
            return errored(message, Text(traceback.format_exc()))


def _foundations(claim: Claim) -> list[Claim]:
    """All that a claim rests on, the deepest first."""
    below = (deeper for near in claim.rests_on for deeper in (*_foundations(near), near))
    return list(dict.fromkeys(below))
