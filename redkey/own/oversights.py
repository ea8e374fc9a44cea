"""Signs that an own claim which ended well tried nothing."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from redkey_properties.frameworks.modules import names_in
from redkey_properties.subjects.learner import Learner
from redkey_properties.subjects.models import EncoderDecoder

_FUNCTIONS = {*EncoderDecoder.CALLS, *Learner.CALLS}  # which a subject may lack


@contextmanager
def variables_of(rule: Callable[..., Any]) -> Iterator[list[Any]]:
    """Once the block has called `rule`: the values of its variables when it returned."""
    values: list[Any] = []
    frames: list[FrameType] = []
    code = getattr(inspect.unwrap(rule), "__code__", None)

    def keep_frame(frame: FrameType, *_: object) -> None:
        if frame.f_code is code:
            frames.append(frame)
            sys.setprofile(None)

    if code and not sys.getprofile():  # a profiler could not be put back
        sys.setprofile(keep_frame)
    try:
        yield values
        values += (value for frame in frames for value in frame.f_locals.values())
    finally:
        if sys.getprofile() is keep_frame:
            sys.setprofile(None)


def is_about_facts(rule: Callable[..., Any]) -> bool:
    """Whether its code uses the subject and names none of its functions, and so need call none."""
    rule = inspect.unwrap(rule)
    if not inspect.isfunction(rule):
        return True
    code, subject = rule.__code__, rule.__code__.co_varnames[0]
    operands = (each.argval for each in dis.get_instructions(code) if "FAST" in each.opname)
    uses = (subject in each if isinstance(each, tuple) else subject == each for each in operands)
    helpers = (rule.__globals__.get(name) for name in names_in(code))
    codes = (
        f.__code__ for f in filter(inspect.isfunction, helpers) if f.__module__ == rule.__module__
    )
    names = set(names_in(code)).union(*map(names_in, codes))
    return (subject in code.co_cellvars or any(uses)) and not names & _FUNCTIONS
