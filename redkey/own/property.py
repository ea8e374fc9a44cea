"""The property of every own claim: its function is called once, and no assertion in it breaks."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import SkipTest

import pytest
from hypothesis import is_hypothesis_test
from hypothesis.errors import FlakyFailure
from hypothesis.observability import TestCaseObservation

from redkey.own.examples import Examples
from redkey.own.numpy_subject import Usage, numpy_subject
from redkey.own.oversights import is_about_facts, variables_of
from redkey_properties.engine.cases import Caller, through
from redkey_properties.engine.findings import Finding, Stop, errored, skipped
from redkey_properties.engine.properties import Property
from redkey_properties.engine.tracebacks import headline, without_torch
from redkey_properties.engine.trial import Trial
from redkey_reports.wording import count
from redkey_spec.errors import Caution
from redkey_spec.evidence import Text
from redkey_spec.relations import Exact

_LONGEST_TEXT = 4000  # characters: an assertion may print a whole array
_MACHINERY = ("redkey", "hypothesis", "contextlib", "_pytest")  # how their modules' names begin


class _Ending(NamedTuple):
    """An exception that ended a claim."""

    is_assertion: bool  # of the claim's own
    message: str
    shown: tuple[str, ...]  # the example and the stack
    note: str = ""

    def told_in(self, finding: Finding) -> Finding:
        """In the user's own words, which a judge would make a sentence of."""
        evidence = (Text(text[:_LONGEST_TEXT]) for text in self.shown if text)
        told = replace(finding, message=self.message[:_LONGEST_TEXT])
        return told.plus(*evidence, note=self.note)


class _ClaimCaller(Caller[Any]):
    """Calls the user's function. Any ending but a pass or a broken assertion stops the case."""

    def __init__(self, trial: Trial[Any]) -> None:
        super().__init__(trial)
        self._clock, self._rng = ExitStack(), trial.rng.spawn(1)[0]
        self.examples = Examples(trial, self._rng, self._restart_clock)
        self.usage = Usage(self._restart_clock)
        self.ending: _Ending | None = None

    def run(self) -> None:
        if sys.flags.optimize:
            raise Stop(errored("Python ignores assertions under -O or PYTHONOPTIMIZE. Unset that."))
        try:
            oversight = self._call(self.trial.claim.rule)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # SystemExit too: a claim must not end the run
            self.ending = self._ending(error)
            if not self.ending.is_assertion:
                raise Stop(self.ending.told_in(errored(""))) from None
        else:
            if oversight:
                raise Stop(errored(oversight))

    def _call(self, rule: Any) -> str:
        """Why it is no pass that the function returned, if it is none."""
        subject = numpy_subject(replace(self.trial, watch=nullcontext), self.usage)
        keywords = {"rng": self._rng} if "rng" in inspect.signature(rule).parameters else {}
        with self._clock, self.examples.running():
            self._restart_clock()
            with variables_of(rule) as variables:
                returned = rule(subject, **keywords)
        for test in filter(inspect.isfunction, [returned, *variables]):
            if is_hypothesis_test(test) and (name := test.__name__) not in self.examples.called:
                return f"The claim defines `{name}` with @given, but never calls it. Add {name}()."
        if returned is not None and not _is_true(returned):
            return f"The claim returned {returned!r:.60}, where it should assert."
        if returned is None and not self.usage.calls and not is_about_facts(rule):
            advice = "Where it does not apply, call pytest.skip."
            warning = f"{self.trial.claim.id} passed, but never used its subject. {advice}"
            warnings.warn(Caution(warning), stacklevel=1)
        return ""

    def _ending(self, error: BaseException) -> _Ending:
        if isinstance(error, SkipTest | pytest.skip.Exception):
            if self.examples.failure:  # Hypothesis drops it if it meets a skip while shrinking
                return _observed(self.examples.failure, self.usage)
            if error not in self.usage.raised:
                raise Stop(skipped(str(error)))
        return _raised(error, self.usage)

    def _restart_clock(self) -> None:
        """The claim's own code may hang too, so whole examples are timed rather than calls."""
        self._clock.close()
        self._clock.enter_context(self.trial.watch())


def _asserts(claim: _ClaimCaller, case: None) -> Iterator[Exact]:
    claim.run()
    yield Exact(claim.ending is None)


def _as_raised(claim: _ClaimCaller, case: None, failure: Finding) -> Finding:
    assert claim.ending
    return claim.ending.told_in(failure)


def _with_counts(claim: _ClaimCaller, held: Finding) -> Finding:
    examples = f"on {count(claim.examples.held, 'example')}, " if claim.examples.held else ""
    calls = count(claim.usage.calls, "call")
    return replace(held, message=f"Held {examples}in {calls} of the subject.")


ASSERTS = Property(_asserts, through(_ClaimCaller), if_broken=_as_raised, if_held=_with_counts)


def _is_true(returned: Any) -> bool:
    """Whether it is a condition that holds, or several. A number, such as a gap, is none."""
    if callable(getattr(returned, "tolist", None)):  # of any framework, on any device
        returned = returned.tolist()
    if isinstance(returned, tuple | list):
        return bool(returned) and all(map(_is_true, returned))
    return returned is True


def _raised(error: BaseException, usage: Usage) -> _Ending:
    causes = list(_causes(error))
    assertions = [each for each in causes if _is_assertion(type(each)) and each not in usage.raised]
    cause = [*assertions, *causes][0]
    frames = traceback.StackSummary.extract(
        (frame, line)
        for frame, line in traceback.walk_tb(cause.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(_MACHINERY)
    )
    # Hypothesis attaches its smallest example as a note.
    example = "\n".join(getattr(cause, "__notes__", None) or getattr(error, "__notes__", ()))
    stack = "".join(without_torch(frames).format()).rstrip()
    if assertions:
        line = frames[-1].line if frames else ""
        message = str(cause).strip() or line or "An assertion failed."
    else:
        whose = "The subject" if cause in usage.raised else "The claim"
        message = f"{whose} raised {headline(cause)}"
    flaky = "This did not happen again when the example was repeated."
    note = flaky if isinstance(error, FlakyFailure) else ""
    return _Ending(bool(assertions), message, (example, stack), note)


def _observed(example: TestCaseObservation, usage: Usage) -> _Ending:
    """Of this, Hypothesis has kept only the exception's type and its traceback."""
    origin, stack = example.metadata.interesting_origin, (example.metadata.traceback or "").strip()
    kind = origin.exc_type if origin else BaseException
    is_own = _is_assertion(kind) and kind not in map(type, usage.raised)
    return _Ending(is_own, stack.rpartition("\n")[2], (example.representation, stack))


def _causes(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _causes(inner)
    else:
        yield error


def _is_assertion(kind: type[BaseException]) -> bool:
    """`pytest.fail` and `pytest.raises` have an exception of their own; xfail's derives from it."""
    return issubclass(kind, AssertionError) or kind is pytest.fail.Exception
