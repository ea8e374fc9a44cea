"""Results that a merged run keeps from before a recheck. A note marks each, and is saved."""

import re
from collections.abc import Collection
from dataclasses import replace

from redkey_spec.results import Result, Verdict

_MARK = "Kept from an earlier run, and not tried since."
# How the runner says that another claim's failure stood in the way.
_BLOCKED = re.compile(r"It rests on (\S+), which failed\.|It ended in an error, as (\S+) did\.")


def is_earlier(result: Result) -> bool:
    return _MARK in result.notes


def as_earlier(result: Result, holding: Collection[tuple[str, str]]) -> Result:
    """`holding` are the subjects and claims that hold in the later run."""
    blocked = _BLOCKED.fullmatch(result.message)
    if blocked and result.verdict is Verdict.INCONCLUSIVE:
        beneath = blocked[1] or blocked[2]
        if (result.subject, beneath) in holding:
            message = f"It was left undecided while {beneath} was broken. Check it again."
            result = replace(result, message=message)
    return result if is_earlier(result) else replace(result, notes=(*result.notes, _MARK))
