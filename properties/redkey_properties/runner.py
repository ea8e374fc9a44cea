"""The one runner behind the library, the command and pytest."""

import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, chdir, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.findings import Finding, Stop, errored, inconclusive, skipped
from redkey_properties.ports.loading import black_box_probes
from redkey_properties.registry import probes_for
from redkey_properties.trial import Trial
from redkey_spec.claims import Claim, select
from redkey_spec.errors import Caution, UsageError, suggest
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
        self, subject: Subject, options: Options, name: str = "", watch: Watch = nullcontext
    ) -> None:
        self.subject = subject
        self.name = name or subject.name or type(subject).__name__
        self.options = options
        self.watch = watch
        self.results: dict[str, Result] = {}
        self.measurements: dict[object, Any] = {}
        self._cleanup = ExitStack()  # what must last until every claim is settled
        self._probes = probes_for(type(subject))
        if isinstance(subject, Port):
            self._probes |= black_box_probes(subject, self._cleanup)
        if frameworks.in_training_mode(getattr(subject, "forward", None)):
            advice = "is in training mode, where dropout is on. Call .eval() on it first."
            warnings.warn(Caution(f"The torch module of {self.name} {advice}"), stacklevel=2)

    @property
    def claims(self) -> list[Claim]:
        """The selected claims that apply to this kind of subject."""
        return [claim for claim in select(self.options.claims) if claim in self._probes]

    def run(self) -> list[Result]:
        return [self.result(claim) for claim in self.claims]

    def result(self, claim: Claim) -> Result:
        if claim.id not in self.results:
            self.results[claim.id] = Result(self.name, claim.id, **vars(self._decide(claim)))
            if all(selected.id in self.results for selected in self.claims):
                self._cleanup.close()
        return self.results[claim.id]

    def _decide(self, claim: Claim) -> Finding:
        if claim not in self._probes:
            return skipped("This claim is about another kind of subject.")
        if lack := self._probes[claim].lack(self.subject):
            return skipped(lack)
        below = [self.result(foundation) for foundation in _foundations(claim)]
        for result in below:
            if result.verdict is Verdict.FAIL:
                return inconclusive(f"It rests on {result.claim}, which failed.")
        # A subject that raised on some input may still answer this claim's, so try it.
        finding = self._try(claim)
        reported = {selected.id for selected in self.claims}
        for result in below:
            if result.verdict is finding.verdict is Verdict.ERROR and result.claim in reported:
                return inconclusive(f"The subject raised here too, as in {result.claim}.")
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
