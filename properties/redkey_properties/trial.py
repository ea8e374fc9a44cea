"""One claim being tried on one subject: all that a probe may use."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from redkey_properties import frameworks
from redkey_properties.findings import Finding, Stop, errored
from redkey_properties.tracebacks import headline, users_traceback
from redkey_spec.claims import Claim
from redkey_spec.evidence import Rows, Text
from redkey_spec.results import Verdict
from redkey_spec.subject import Subject, TokenSubject

if TYPE_CHECKING:
    from redkey_properties.runner import Examination

S_co = TypeVar("S_co", bound=Subject, covariant=True)
S = TypeVar("S", bound=Subject)
T = TypeVar("T")

# Each claim's fixed share of the false-alarm budget: a run of 100 statistical claims errs with
# probability at most 1e-6, and a claim gives the same verdict when it is run alone.
ALPHA = 1e-8


class Trial(Generic[S_co]):
    def __init__(self, examination: "Examination", subject: S_co, claim: Claim, key: str) -> None:
        self.subject = subject
        self.claim = claim
        self.profile = examination.options.profile
        digest = hashlib.sha256(f"{examination.options.seed} {key}".encode()).digest()
        self.seed = int.from_bytes(digest[:7])
        self.rng = np.random.default_rng(self.seed)
        self._examination = examination

    def effort(self, quick: T, default: T, thorough: T) -> T:
        return {"quick": quick, "default": default, "thorough": thorough}[self.profile]

    def about(self, subject: S) -> "Trial[S]":
        """The same claim, tried on a subject that this one holds."""
        return Trial(self._examination, subject, self.claim, self.claim.id)

    def examine(self, subject: Subject, profile: str) -> "Examination":
        """A fresh examination of a subject that this one holds. Its calls count as this claim's."""
        outer = self._examination
        options = replace(outer.options, profile=profile, claims=())
        return type(outer)(subject, options, watch=lambda _: outer.watch(self.claim))

    def verdict(self, claim: Claim) -> Verdict:
        """What became of another claim about this subject; it is tried now if it has not been."""
        return self._examination.result(claim).verdict

    def finding(self, claim: Claim) -> Finding:
        """As `verdict`, with its reasons."""
        return self._examination.finding(claim)

    @cached_property
    def avoided(self) -> dict[Claim, Any]:
        """The smallest input of each known failure beneath this claim. It is tried elsewhere."""
        return self._examination.avoided(self.claim)

    def shared(self, measure: Callable[..., T], *details: str) -> T:
        """Take `measure(trial, *details)` once for all claims, under a seed of its own."""
        memory, key = self._examination.measurements, (measure, *details)
        if key not in memory:
            name = " ".join((measure.__qualname__, *details))
            trial = Trial(self._examination, self.subject, self.claim, name)
            try:
                with frameworks.seeded(trial.seed):
                    memory[key] = measure(trial, *details)
            except Stop as stop:
                if stop.finding.verdict is Verdict.ERROR:
                    raise  # not kept: a subject that died once may answer the next claim
                memory[key] = stop
        measurement: T | Stop = memory[key]
        if isinstance(measurement, Stop):
            raise measurement
        return measurement

    def call(self, function: str, *given: Any, **offered: Any) -> Any:
        """Call one of the subject's functions, with the offered arguments that it names.

        Arrays go in as fresh copies, in the subject's framework. An offer of None is withheld.
        """
        target = getattr(self.subject, function)
        named = self.subject.extras[function]
        offered = {key: item for key, item in offered.items() if key in named and item is not None}
        place = self.subject.arrays, self._devices[function]
        arguments = [frameworks.hand_over(item, *place) for item in given]
        keywords = {key: frameworks.hand_over(item, *place) for key, item in offered.items()}
        mode = nullcontext() if self.subject.LEARNS else frameworks.no_gradients()
        try:
            with self._examination.watch(self.claim), mode:
                return target(*arguments, **keywords)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # SystemExit too: a subject must not end the run
            inputs = dict(zip(self.subject.CALLS[function].given, given, strict=True)) | offered
            raise Stop(
                errored(
                    f"{function}({_describe(inputs)}) raised {headline(error)}",
                    *_small_inputs(inputs),
                    Text(users_traceback(error)),
                )
            ) from None

    @cached_property
    def ordinary_ids(self) -> NDArray[np.int64]:
        """The vocabulary without its reserved ids."""
        assert isinstance(self.subject, TokenSubject)
        return np.delete(np.arange(self.subject.vocab_size), list(self.subject.reserved_ids))

    @cached_property
    def _devices(self) -> dict[str, Any]:
        subject = self.subject
        return {name: frameworks.device_of(getattr(subject, name)) for name in subject.extras}


def _describe(inputs: dict[str, Any]) -> str:
    def brief(name: str, item: Any) -> str:
        if isinstance(item, np.ndarray):
            return f"{name}{list(item.shape)}"
        return f"{name}={item}" if isinstance(item, int) else name

    return ", ".join(brief(name, item) for name, item in inputs.items())


def _small_inputs(inputs: dict[str, Any]) -> list[Rows]:
    rows = {
        f"{name}[{index}]": row.astype(int).tolist()
        for name, item in inputs.items()
        if isinstance(item, np.ndarray) and item.dtype.kind in "ib" and item.size <= 64
        for index, row in enumerate(np.atleast_2d(item))
    }
    return [Rows(rows)] if rows else []
