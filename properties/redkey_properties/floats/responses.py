"""Whether a function that raises has refused its input, or has crashed on it."""

import dis
import re
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from redkey_properties.engine.findings import OutOfMemory, Stop

_BUGS = LookupError, TypeError, AttributeError, NameError, ArithmeticError
_OF_THE_DEVICE = re.compile("illegal|device-side|misaligned")
# What these raise is most often about the function's own use of them.
_LIBRARIES = "numpy", "scipy", "torch", "jax", "einops", "redkey_properties"
_REFUSAL = re.compile(
    "(?i)support(?!ed operation)|not ?implemented|no (available|viable|execution)"
    "|multiple of|divisible|at most|too (long|large|short)|out of resource"
)


class Response(Enum):
    ANSWERED = auto()
    REFUSED = auto()
    CRASHED = auto()
    OUT_OF_MEMORY = auto()


def response_to(call: Callable[[Any], object], case: Any) -> Response:
    raised = None
    for _ in range(2):
        try:
            call(case)
        except OutOfMemory:
            return Response.OUT_OF_MEMORY
        except Stop as stop:
            raised = stop
        else:
            if raised:  # only now and then, so the claims might not meet it
                raise raised
            return Response.ANSWERED
    return Response.REFUSED if _is_refusal(raised) else Response.CRASHED


def _is_refusal(error: BaseException | None) -> bool:
    """It comes from the function's own `raise` or `assert`, or says that it is a refusal."""
    while isinstance(error, Stop):
        error = error.__context__
    if not isinstance(error, Exception) or isinstance(error, _BUGS):
        return False
    said = f"{type(error).__name__}: {error}".partition("\n")[0]
    return not _OF_THE_DEVICE.search(said) and (bool(_REFUSAL.search(said)) or _is_own(error))


def _is_own(error: Exception) -> bool:
    last = error.__traceback__
    assert last
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    is_statement = dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    return is_statement and frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
