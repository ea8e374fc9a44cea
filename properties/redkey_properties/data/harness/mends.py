"""The usual slips in a data subject's adapter, each with a wrapper that may mend it."""

import sys
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any

import numpy as np

from redkey_properties.data.harness.cases import collator_of
from redkey_properties.data.harness.collator import Collator
from redkey_properties.data.helpers import row_by_row
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.slips import (
    Expression,
    Mend,
    Wrapper,
    argument,
    call_of,
    in_each_framework,
    lambda_for,
)
from redkey_properties.engine.trial import Trial

_ORDINARY_CALLS = 12  # of which most must fail, for the fault to be the adapter's
_AS_LISTS = argument("ids").then("%.tolist()", methodcaller("tolist"))


def _each_row(rows: Expression, form: str, step: Callable[[Any], Any]) -> Expression:
    return rows.then(f"[{form} for row in %]", lambda all_rows: list(map(step, all_rows)))


def _in_a_dict(row: Any) -> dict[str, Any]:
    return {"input_ids": row}


# For each function, the other forms in which it may want its input.
_FORMS = {
    "collate": {
        "takes each row as a list": _each_row(
            argument("rows"), "row.tolist()", methodcaller("tolist")
        ),
        "takes each row as a dict": _each_row(
            argument("rows"), '{"input_ids": row.tolist()}', lambda row: _in_a_dict(row.tolist())
        ),
        "takes each row as a dict of arrays": _each_row(
            argument("rows"), '{"input_ids": row}', _in_a_dict
        ),
    },
    "mask": {
        "takes a list of lists": _AS_LISTS,
        "takes each row as a dict": _each_row(_AS_LISTS, '{"input_ids": row}', _in_a_dict),
    },
    "corrupt": {"takes a list": _AS_LISTS},
    "denoise": {"takes a list": _AS_LISTS},
}
# The forms in which a masker may want its one row, each with a wrapper for `redkey.row_by_row`.
_ROW_FORMS = {
    "a list": Wrapper("redkey.row_by_row(mask)", row_by_row),
    "a NumPy array": Wrapper(
        "redkey.row_by_row(lambda row: mask(np.array(row)))",
        lambda mask: row_by_row(lambda row: mask(np.array(row))),
    ),
    "a torch tensor": Wrapper(
        "redkey.row_by_row(lambda row: mask(torch.tensor(row)))",
        lambda mask: row_by_row(lambda row: mask(sys.modules["torch"].tensor(row))),
    ),
}


def other_forms(trial: Trial[Any]) -> Iterator[Mend]:
    """For `mends`: the forms in which a collator may want its input."""
    collator, subject = collator_of(trial), trial.subject
    if not _mostly_fails(collator):
        return
    [function] = subject.CALLS
    plain = in_each_framework(subject, function)
    yield from plain
    for mend in plain:
        for habit, form in _FORMS.get(function, {}).items():
            wrapper = lambda_for(subject, function, call_of(subject, function, form))
            yield mend._replace(habits=(*mend.habits, habit), wrapper=wrapper)
    if function == "mask" and not subject.extras["mask"]:
        for row, wrapper in _ROW_FORMS.items():
            yield Mend("mask", (f"takes one row, as {row}",), wrapper)


def _mostly_fails(collator: Collator[Any]) -> bool:
    planned = collator.planned_shapes()
    ordinary, failures = planned[:: max(len(planned) // _ORDINARY_CALLS, 1)], 0
    for shape in ordinary:
        try:
            collator.call_anew(shape)
        except Stop as stop:
            failures += stop.finding.verdict.broken
    return 2 * failures > len(ordinary)
