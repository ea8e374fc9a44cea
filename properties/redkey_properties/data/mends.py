"""The usual slips in a data subject's adapter, each with a wrapper that may mend it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from redkey_properties.data.runner import DataRunner
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.slips import (
    Attempt,
    Mend,
    call_of,
    in_each_framework,
    lambda_for,
    naming_slips,
)
from redkey_properties.engine.trial import Trial

_ORDINARY_CALLS = 12  # of which most must fail, for the fault to be the adapter's
_ONE_LIST = {"takes a list": "ids.tolist()"}
# For each function, the other forms in which it may want its input.
_FORMS = {
    "collate": {
        "takes each row as a list": "[row.tolist() for row in rows]",
        "takes each row as a dict": '[{"input_ids": row.tolist()} for row in rows]',
        "takes each row as a dict of arrays": '[{"input_ids": row} for row in rows]',
    },
    "mask": {
        "takes a list of lists": "ids.tolist()",
        "takes each row as a dict": '[{"input_ids": row} for row in ids.tolist()]',
    },
    "corrupt": _ONE_LIST,
    "denoise": _ONE_LIST,
}
# The forms in which a masker may want its one row, each with what `redkey.row_by_row` is given.
_ROW_FORMS = {
    "a list": "mask",
    "a NumPy array": "lambda row: mask(np.array(row))",
    "a torch tensor": "lambda row: mask(torch.tensor(row))",
}


def naming_slips_of(function: str, runner: DataRunner[Any, Any]) -> Callable[[Attempt], Attempt]:
    """For the probe of a topic's `output` claim, whose runner calls this function."""

    def mends(trial: Trial[Any]) -> Iterator[Mend]:
        planned = runner.planned(trial)
        ordinary = planned[:: max(len(planned) // _ORDINARY_CALLS, 1)]
        if 2 * _failures(trial, runner, ordinary) > len(ordinary):
            yield from _mends(trial, function)

    return naming_slips(mends)


def _failures(trial: Trial[Any], runner: DataRunner[Any, Any], cases: Sequence[Any]) -> int:
    count = 0
    for case in cases:
        try:
            runner.run(trial, case)
        except Stop as stop:
            count += stop.finding.verdict.broken
    return count


def _mends(trial: Trial[Any], function: str) -> Iterator[Mend]:
    subject = trial.subject
    plain = in_each_framework(subject, function)
    yield from plain
    for mend in plain:
        for habit, form in _FORMS.get(function, {}).items():
            wrapper = lambda_for(subject, function, call_of(subject, function, form))
            yield mend._replace(habits=(*mend.habits, habit), wrapper=wrapper)
    if function == "mask" and not subject.extras["mask"] and "redkey" in sys.modules:
        for form, masker in _ROW_FORMS.items():
            yield Mend("mask", (f"takes one row, as {form}",), f"redkey.row_by_row({masker})")
