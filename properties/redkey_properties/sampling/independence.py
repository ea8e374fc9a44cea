"""The probe that rows and calls are draws of their own. It assumes nothing about the chances."""

from collections.abc import Iterator

import numpy as np

from redkey_properties.engine.findings import Finding, failed, inconclusive, skipped
from redkey_properties.engine.registry import probe
from redkey_properties.engine.statistics import BinomialTest, judge, pooled
from redkey_properties.engine.trial import Trial
from redkey_properties.sampling.designs import Designer
from redkey_properties.sampling.draws import call, lay_out, most_rows
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.claims import sampling
from redkey_spec.evidence import Rows
from redkey_spec.inputs import Ids
from redkey_spec.results import Verdict

_ROWS = 16, 256  # in a call, at least and at most
_CALLS = 32, 32, 128  # by profile
_LOGITS = 2**16  # in a call, beyond which it has the fewest rows
_DISTANCES = *range(1, 17), 32, 64, 128
_COPIED = 0.499  # how far the share moves if neighbours always match; a pass must rule that out

NO_CHOICE = "These settings leave one token to take, so there is no draw to test."


def has_a_choice(subject: Sampler) -> str:
    return NO_CHOICE if subject.greedy else ""


@probe(sampling.independent, Sampler, needs=has_a_choice)
def independent(trial: Trial[Sampler]) -> Finding:
    steps = sampling.declared_steps(trial.subject)
    design = Designer(trial, steps).for_independence()
    if np.count_nonzero(sampling.chances(design.logits, steps)) < 2:
        return skipped(NO_CHOICE)
    rows = min(int(np.clip(_LOGITS // design.width, *_ROWS)), most_rows(design.width))
    calls = trial.effort(*_CALLS) * max(_ROWS[0] // rows, 1)
    logits = np.repeat(lay_out(trial, design)[1][-1:], rows, axis=0)
    ids = np.stack([call(trial, logits) for _ in range(calls)])  # [calls, rows]
    if (ids == ids[0, 0]).all():
        return inconclusive(f"All {ids.size:,} draws from the same logits gave the same token.")

    by_row, by_call = list(_tests(ids, "rows apart")), list(_tests(ids.T[::-1], "calls apart"))
    finding = judge([by_row[0], by_call[0]], [*by_row[1:], *by_call[1:]], needed=_COPIED)
    if finding.verdict is not Verdict.FAIL:
        return finding
    shown = Rows({f"call {index}": ids[index, :12].tolist() for index in range(3)})
    if (ids == ids[0]).all():
        message = f"All {calls} calls with the same logits gave the same {rows} ids."
        return failed(message, shown, notes=["Likely cause: it is seeded anew on each call."])
    if (ids == ids[:, :1]).all():
        message = f"In each of {calls} calls, {rows} rows of the same logits all gave the same id."
        return failed(message, shown, notes=["Likely cause: the rows share their noise."])
    # Draws that repeat mislead the other tests too, so report the clearest.
    clearest = min(by_row + by_call, key=lambda test: test.p_value)
    return judge([clearest], needed=_COPIED).plus(
        shown,
        note="Equal logits were sent in every row and call. A draw should match its neighbour "
        "as often as it matches a draw from another row of another call.",
    )


def _tests(ids: Ids, by: str) -> Iterator[BinomialTest]:
    """Neighbours lie along the second axis. No draw is used twice in a test, so each is exact."""
    lines, length = len(ids) // 2 * 2, ids.shape[1]
    own, other = ids[0:lines:2], ids[1:lines:2]
    places = np.arange(length)
    for distance in (distance for distance in _DISTANCES if 2 * distance <= length):
        first = places[(places // distance % 2 == 0) & (places + distance < length)]
        second = first + distance
        share = sampling.independent(own[:, first], own[:, second], other[:, second])
        yield pooled(share, by, str(distance))
