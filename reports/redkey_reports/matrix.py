"""Subjects side by side: a claims-by-subjects matrix for each set of subjects that share claims."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from redkey_reports.tables import grouped
from redkey_reports.wording import statement
from redkey_spec.claims import CLAIMS
from redkey_spec.results import Result


@dataclass(frozen=True)
class Matrix:
    subjects: list[str]  # those with a broken claim first
    claims: list[str]  # in reading order
    cells: dict[tuple[str, str], Result]  # by subject and claim

    @cached_property
    def statements(self) -> dict[str, str]:
        return {result.claim: statement(result) for result in self.cells.values()}


def matrices(results: Sequence[Result]) -> list[Matrix]:
    by_subject = grouped(results, lambda result: result.subject)
    # A masker beside a decoder would only add empty cells, so each kind gets its own matrix.
    kinds: list[set[str]] = []
    for own in by_subject.values():
        claims = {result.claim for result in own}
        related = [kind for kind in kinds if kind & claims]
        kinds = [kind for kind in kinds if kind not in related] + [claims.union(*related)]
    found = [_matrix([result for result in results if result.claim in kind]) for kind in kinds]
    found.sort(key=lambda matrix: min(map(list(by_subject).index, matrix.subjects)))
    return [matrix for matrix in found if len(matrix.subjects) > 1]


def _matrix(results: list[Result]) -> Matrix:
    place = {claim: index for index, claim in enumerate(CLAIMS)}
    alarmed = {result.subject for result in results if result.alarming}
    return Matrix(
        sorted(dict.fromkeys(r.subject for r in results), key=lambda name: name not in alarmed),
        sorted({r.claim for r in results}, key=lambda claim: (place.get(claim, len(place)), claim)),
        # Should two subjects have one name, a failure is the result to show.
        {(r.subject, r.claim): r for r in sorted(results, key=lambda result: result.alarming)},
    )
