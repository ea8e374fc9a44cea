"""The probe of every own claim: call the user's function, and judge how that ends."""

import inspect
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any
from unittest import SkipTest

import pytest
from hypothesis.errors import FlakyFailure

from redkey.own.examples import Examples
from redkey.own.numpy_subject import NumpySubject, Usage
from redkey_properties.engine.findings import Finding, errored, failed, passed, skipped
from redkey_properties.engine.tracebacks import headline, without_torch
from redkey_properties.engine.trial import Trial
from redkey_reports.wording import count
from redkey_spec.errors import Caution
from redkey_spec.evidence import Text

_LONGEST_TEXT = 4000  # characters: an assertion may print a whole array
_MACHINERY = ("redkey", "hypothesis", "contextlib", "_pytest")  # how their modules' names begin
# By profile. A pipeline may never end, and a claim that loops over its batches must.
_MOST_BATCHES = (1_000, 20_000, 1_000_000)


def decide(trial: Trial[Any]) -> Finding:
    if sys.flags.optimize:
        return errored("Python ignores assertions under -O or PYTHONOPTIMIZE. Run it without.")
    rule, rng, clock = trial.claim.rule, trial.rng.spawn(1)[0], ExitStack()

    def restart_clock() -> None:
        """The claim's own code may hang too, so whole examples are timed rather than calls."""
        clock.close()
        clock.enter_context(trial.watch())

    examples = Examples(trial, rng, restart_clock)
    usage = Usage(trial.effort(*_MOST_BATCHES), restart_clock)
    keywords = {"rng": rng} if "rng" in inspect.signature(rule).parameters else {}
    try:
        with clock, examples.running():
            restart_clock()
            returned = rule(NumpySubject(trial.subject, usage), **keywords)
        if usage.idle and returned is None and not examples.uncalled:
            advice = "Where it does not apply, call pytest.skip."
            warning = f"{trial.claim.id} passed, but never used its subject. {advice}"
            warnings.warn(Caution(warning), stacklevel=1)
    except KeyboardInterrupt:
        raise
    except (SkipTest, pytest.skip.Exception) as skip:
        if examples.failure:  # Hypothesis drops a failure if it meets a skip while shrinking
            return _broken(examples.failure, usage)
        return _broken(skip, usage) if skip in usage.raised else skipped(str(skip))
    except BaseException as error:  # SystemExit too: a claim must not end the run
        return _broken(error, usage)
    if examples.uncalled:
        name = examples.uncalled[0].__name__
        return errored(f"The claim defines `{name}` with @given, but never calls it. Add {name}().")
    if returned is not None and not _is_true(returned):
        return errored(f"The claim returned {returned!r:.60}, where it should assert.")
    on_examples = f"on {count(examples.held, 'example')}, " if examples.held else ""
    return passed(f"Held {on_examples}in {count(usage.calls, 'call')} of the subject.")


def _is_true(returned: Any) -> bool:
    """Whether it is a condition that holds, or several. A number, such as a gap, is none."""
    if callable(getattr(returned, "tolist", None)):  # of any framework, on any device
        returned = returned.tolist()
    if isinstance(returned, tuple | list):
        return bool(returned) and all(map(_is_true, returned))
    return returned is True


def _broken(error: BaseException, usage: Usage) -> Finding:
    """A failure if one of the claim's own assertions broke, and otherwise an error."""
    causes = list(_causes(error))
    assertions = [cause for cause in causes if _is_assertion(cause) and cause not in usage.raised]
    cause = [*assertions, *causes][0]
    frames = traceback.StackSummary.extract(
        (frame, line)
        for frame, line in traceback.walk_tb(cause.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith(_MACHINERY)
    )
    # Hypothesis attaches its smallest example as a note.
    example = "\n".join(getattr(cause, "__notes__", None) or getattr(error, "__notes__", ()))
    stack = "".join(without_torch(frames).format()).rstrip()
    evidence = [Text(text[:_LONGEST_TEXT]) for text in (example, stack) if text]
    if assertions:
        line = frames[-1].line if frames else ""
        message = str(cause).strip() or line or "An assertion failed."
        finding = failed(message[:_LONGEST_TEXT], *evidence)
    else:
        whose = "The subject" if cause in usage.raised else "The claim"
        finding = errored(f"{whose} raised {headline(cause)}", *evidence)
    if isinstance(error, FlakyFailure):
        return finding.plus(note="This did not happen again when the example was repeated.")
    return finding


def _causes(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from _causes(inner)
    else:
        yield error


def _is_assertion(error: BaseException) -> bool:
    """`pytest.fail` and `pytest.raises` have an exception of their own; xfail's derives from it."""
    return isinstance(error, AssertionError) or type(error) is pytest.fail.Exception
