"""Known mistakes in preference pairs. Each body says whether it accounts for the batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.batches.batch import Batch, after
from redkey_properties.batches.guesses import NEARLY_ALWAYS
from redkey_properties.data.harness.causes import Scene
from redkey_properties.data.harness.pairs import PairFinder
from redkey_properties.engine.diagnose import Cause
from redkey_spec.facts import UNSCORED
from redkey_spec.inputs import Ids, Mask
from redkey_spec.relations import all_hold
from redkey_spec.tokens import ahead, shared_start


def _finder(scene: Scene) -> PairFinder:
    finder: PairFinder = scene.source.once(PairFinder)
    return finder


def _batches(scene: Scene) -> Sequence[Batch]:
    """The one that failed; or the first ones, if it was a count over all that did."""
    return [scene.case] if isinstance(scene.case, Batch) else _finder(scene).batches


def _matched_by(partner: Callable[[int, int], int]) -> Callable[[Scene, Any], bool]:
    """`partner(row, rows)` is the one with which a row would have its prompt in common."""

    def body(scene: Scene, _: Any) -> bool:
        found = [_finder(scene).pairs(batch).texts for batch in _batches(scene)]
        return all(
            len(texts) > 2 and _nearest(texts, row, partner(row, len(texts)))
            for texts in found
            for row in range(len(texts) // 2)
        )

    return body


def _nearest(texts: list[Ids], row: int, other: int) -> bool:
    """Whether no row shares more of its start than that other one does, and some row less."""
    shared = np.array([shared_start(texts[row], text) for text in texts])
    rest = np.delete(shared, row)
    return bool(shared[other] == rest.max() > rest.min())


def _shuffled_apart(scene: Scene, _: None) -> bool:
    halves = [
        (pairs.prompts[: len(pairs)], pairs.prompts[len(pairs) :])
        for pairs in map(_finder(scene).pairs, _batches(scene))
    ]
    return all(
        len(prompt) and any(np.array_equal(prompt, other) for other in rejected)
        for chosen, rejected in halves
        for prompt in chosen
    )


def _one_lacks_the_start(scene: Scene, _: None) -> bool:
    found = [_finder(scene).pairs(batch) for batch in _batches(scene)]
    return all(
        len(one)
        and len(other)
        and (np.array_equal(one[1:], other) or np.array_equal(other[1:], one))
        for pairs in found
        for one, other in zip(pairs.prompts[: len(pairs)], pairs.prompts[len(pairs) :], strict=True)
    )


def _offsets(scene: Scene) -> range:
    return range(1, len(_finder(scene).pairs(_batches(scene)[0])))


def _misaligned(scene: Scene, offset: int) -> bool:
    return _matched_by(lambda row, rows: rows // 2 + (row + offset) % (rows // 2))(scene, None)


UNPAIRED = (
    Cause(
        "preference.interleaved",
        "chosen and rejected rows take turns, where all chosen ones should come first",
        _matched_by(lambda row, _: row ^ 1),
    ),
    Cause(
        "preference.misaligned",
        "the rejected half is rotated by {value} against the chosen one",
        _misaligned,
        _offsets,
    ),
    Cause("preference.shuffled", "each half is in an order of its own", _shuffled_apart),
    Cause("preference.start_token", "only one side has the start token", _one_lacks_the_start),
)


def _mended_by(mend: Callable[[Batch], Mask]) -> Callable[[Scene, Any], bool]:
    """`mend` gives the inputs that would be scored without the mistake."""

    def relabelled(batch: Batch) -> Batch:
        record = replace(batch.record, labels=np.where(mend(batch), batch.inputs, UNSCORED))
        return Batch(record, batch.facts)

    def body(scene: Scene, _: Any) -> bool:
        finder = _finder(scene)
        return isinstance(scene.case, Batch) and all(
            all_hold(finder.scoring(relabelled(batch))) for batch in (scene.case, *finder.batches)
        )

    return body


def _earlier(batch: Batch) -> Mask:
    """A mask that is moved on loses its last token at the edge of the batch."""
    scored = batch.record.scored
    return np.asarray(np.c_[scored[:, 1:], scored[:, -1]] & batch.real)


def _with_eos(batch: Batch) -> Mask:
    scored = batch.record.scored
    return np.asarray(scored | (after(scored) & batch.real & (batch.inputs == batch.facts.eos_id)))


def _labels_are_shifted(scene: Scene, _: None) -> bool:
    batch = _batches(scene)[0]
    right = batch.labels == ahead(batch.inputs, 1, batch.inputs.shape[1])
    return not batch.facts.shifts and bool((right | batch.lasts)[batch.record.scored].all())


def _prompt_is_scored(scene: Scene, _: None) -> bool:
    found = map(_finder(scene).pairs, _batches(scene))
    return all((p.prompt_lengths <= 1).reshape(2, -1).all(axis=1).any() for p in found)


MISSCORED = (
    Cause(
        "preference.shifted",
        "the labels are shifted already. If the loss does not shift them, declare shifts=True",
        _labels_are_shifted,
    ),
    Cause("preference.prompt_scored", "the mask covers the prompt too", _prompt_is_scored),
    Cause(
        "preference.padding_scored",
        "the mask runs on into the padding",
        _mended_by(lambda batch: batch.record.scored & batch.real),
    ),
    Cause("preference.mask_late", "the mask is one token late", _mended_by(_earlier)),
    Cause(
        "preference.mask_early",
        "the mask is one token early",
        _mended_by(lambda batch: after(batch.record.scored)),
    ),
    # An early mask leaves out the end token too, so this comes after it.
    Cause(
        "preference.end_unscored", "the end token is masked, as padding is", _mended_by(_with_eos)
    ),
)


TIED = (
    Cause(
        "preference.truncated",
        "a length limit cuts the rows before they differ",
        lambda scene, _: scene.case.cut > NEARLY_ALWAYS * scene.case.identical,
    ),
    Cause(
        "preference.copied",
        "both sides are taken from one column",
        lambda scene, _: scene.case.identical == scene.case.pairs,
    ),
)
