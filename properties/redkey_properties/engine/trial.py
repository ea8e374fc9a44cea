"""One claim being tried on one subject: its seeds, its budget, and the subject's calls."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from redkey_properties import frameworks
from redkey_properties.engine.findings import (
    Enough,
    Finding,
    OutOfMemory,
    Stop,
    errored,
    inconclusive,
)
from redkey_properties.engine.options import PROFILES, Options
from redkey_properties.engine.tracebacks import headline, users_traceback
from redkey_properties.frameworks import compiling
from redkey_properties.subjects.base import Function, Subject, TokenSubject
from redkey_spec.claim import Claim
from redkey_spec.evidence import Rows, Text
from redkey_spec.results import Verdict

S_co = TypeVar("S_co", bound=Subject, covariant=True)
S = TypeVar("S", bound=Subject)
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Trial(Generic[S_co]):
    subject: S_co
    claim: Claim
    options: Options
    stream: str  # names its random stream, so that a claim draws the same when it is run alone
    dependencies: Collection[Claim]  # those that it rests on or consults
    # What became of one of those. It is tried now if need be.
    finding: Callable[[Claim], Finding]
    # The smallest input of each known failure beneath this claim, which is tried on other inputs.
    avoided: Mapping[Claim, Any]
    watch: Callable[[], AbstractContextManager[Any]]  # entered around each call of the subject
    measurements: dict[object, Any]  # see `cached`
    cleanup: ExitStack  # for what must last until every claim is settled

    @cached_property
    def seed(self) -> int:
        return _seed_of(f"{self.options.seed} {self.stream}")

    @cached_property
    def common_seed(self) -> int:
        """For what all claims draw alike."""
        return _seed_of(str(self.options.seed))

    @cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def effort(self, quick: T, default: T, thorough: T) -> T:
        return (quick, default, thorough)[PROFILES.index(self.options.profile)]

    def for_subject(self, subject: S) -> "Trial[S]":
        """The same claim, tried on a subject that this one holds."""
        return replace(cast(Trial[S], self), subject=subject, stream=self.claim.id)

    def verdict(self, claim: Claim) -> Verdict:
        return self.finding(claim).verdict

    def is_broken(self, claim: Claim) -> bool:
        """Whether it is one that this claim rests on or consults, and is `fail` or `error`."""
        return claim in self.dependencies and self.verdict(claim).broken

    def has_failed(self, claim: Claim) -> bool:
        return claim in self.dependencies and self.verdict(claim) is Verdict.FAIL

    def known_to_fail(self, *claims: Claim) -> bool:
        """Whether one of these failed beneath this claim, which is being tried despite that."""
        return any(c.id in self.claim.despite and self.verdict(c) is Verdict.FAIL for c in claims)

    def cached(self, measure: Callable[..., T], *details: object) -> T:
        """`measure(trial, *details)`, taken once for all claims, in a stream named after it."""
        key = (self.subject, measure, *details)
        if key not in self.measurements:
            names = (str(getattr(each, "__qualname__", each)) for each in (measure, *details))
            trial = replace(self, stream=" ".join(names))
            try:
                with frameworks.seeded(trial.seed):
                    self.measurements[key] = measure(trial, *details)
            except Stop as stop:
                if stop.finding.verdict is Verdict.ERROR:
                    raise  # not kept: a subject that died once may answer the next claim
                self.measurements[key] = stop
        measurement: T | Stop = self.measurements[key]
        if isinstance(measurement, Stop):
            raise measurement
        return measurement

    def call(self, function: str, *given: Any, **offered: Any) -> Any:
        """Call one of the subject's functions, with the offered arguments that it names.

        Arrays go in as fresh copies, in the subject's framework. An offer of None is withheld.
        """
        named = self.subject.extras[function]
        offered = {key: item for key, item in offered.items() if key in named and item is not None}
        run = self.prepared(getattr(self.subject, function), self.devices[function], given, offered)
        inputs = dict(zip(self.subject.CALLS[function].given, given, strict=False)) | offered
        return self.answer(function, run, inputs)

    def answer(self, function: str, run: Callable[[], Any], inputs: dict[str, Any]) -> Any:
        """What a prepared call returns. If it raises, that is an error of this function."""
        try:
            return run()
        except (KeyboardInterrupt, Enough):
            raise
        except BaseException as error:  # SystemExit too: a subject must not end the run
            called = f"{function}({_describe(inputs)})"
            raised = errored(
                f"{called} raised {headline(error)}",
                *_small_inputs(inputs),
                Text(users_traceback(error)),
            )
            if frameworks.is_out_of_memory(error):
                raise OutOfMemory(inconclusive(f"Memory ran out in {called}."), raised) from None
            raise Stop(raised) from None

    def prepared(
        self, function: Function, device: Any, given: Iterable[Any], named: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """The heart of `call`: it passes just these arguments, and lets an exception through."""
        place = self.subject.arrays, device
        arguments = [frameworks.hand_over(item, *place) for item in given]
        keywords = {key: frameworks.hand_over(item, *place) for key, item in named.items()}

        def run() -> Any:
            mode = nullcontext() if self.subject.LEARNS else frameworks.no_gradients()
            with self.watch(), mode, compiling.every_shape():
                return function(*arguments, **keywords)

        return run

    @cached_property
    def ordinary_ids(self) -> NDArray[np.int64]:
        """The vocabulary without its reserved ids."""
        assert isinstance(self.subject, TokenSubject)
        return np.delete(np.arange(self.subject.vocab_size), list(self.subject.reserved_ids))

    @cached_property
    def devices(self) -> dict[str, Any]:
        return {name: self.subject.device_for(name) for name in self.subject.extras}


def _seed_of(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7])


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
