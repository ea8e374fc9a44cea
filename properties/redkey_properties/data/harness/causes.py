"""Known mistakes in training data. Each body says whether it accounts for what the source made."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from redkey_properties.batches.batch import Batch
from redkey_properties.data.harness.corrupter import SpanLengths
from redkey_properties.data.harness.masker import ordinary_tokens
from redkey_properties.data.harness.pair_sampler import label_of_continuations
from redkey_properties.data.harness.totals.masked import counted_rows, holds_by_some_count
from redkey_properties.engine.diagnose import Cause, diagnose
from redkey_properties.engine.findings import Finding
from redkey_spec.claims import mlm
from redkey_spec.facts import UNSCORED
from redkey_spec.relations import all_hold
from redkey_spec.tokens import ahead

_MOSTLY = 0.9  # of the labels must fit a shift, for it to be named
_SHIFTS = {0: "not shifted", 1: "shifted once", 2: "shifted twice", -1: "shifted backwards"}


class Scene(NamedTuple):
    source: Any
    case: Any  # the smallest that fails

    @property
    def batch(self) -> Any:
        return self.source.call(self.case)


def among(*causes: Cause) -> Callable[[Any, Any, Finding], Finding]:
    """For `if_broken`."""
    return lambda source, case, failure: diagnose(failure, causes, Scene(source, case))


def _only(values: Any) -> list[Any]:
    """The one value that all have, if they do."""
    distinct = np.unique(values).tolist()
    return distinct if len(distinct) == 1 else []


def _always(scene: Scene, value: Any) -> bool:
    """The body of a cause whose values are found only where it applies."""
    return True


def _labels_are_the_inputs(scene: Scene, _: None) -> bool:
    batch = scene.batch
    wrong = batch.record.scored & (
        (batch.labels != batch.text) | (batch.labels == batch.facts.mask_id)
    )
    return bool(wrong.any() and (batch.labels == batch.inputs)[wrong].all())


def _stray_labels(scene: Scene) -> list[int]:
    batches = [scene.batch, *scene.source.sample]
    return _only(
        np.concatenate([b.labels[b.record.scored & (b.labels != b.text)] for b in batches])
    )


def _only_with_left_padding(scene: Scene, _: None) -> bool:
    if scene.source.recorded or scene.source.subject.padding != "both":
        return False
    return all(
        all_hold(mlm.specials(b.text, b.inputs, b.labels, b.ordinary, b.real))
        for b in (scene.batch, *scene.source.sample)
        if b.real[:, 0].all()
    )


def _undeclared_caps(scene: Scene) -> list[int]:
    """The largest count, if most rows that are due far more have just that."""
    facts, caps = scene.source.facts, []
    for rows in () if facts.max_predictions else scene.source.once(counted_rows):
        largest = rows.seen.selected.max()
        beyond = rows.seen.selected[facts.rate * rows.seen.eligible > 1.5 * largest + 1]
        caps += [largest] if largest and len(beyond) and np.median(beyond) == largest else []
    return caps


def _holds_without_padding(scene: Scene, _: None) -> bool:
    counted = scene.source.once(counted_rows)
    unpadded = [rows._replace(seen=rows.seen.where(rows.seen.side == 0)) for rows in counted]
    return all(rows.way and holds_by_some_count(scene.source, rows) for rows in unpadded)


def _outermost_ids(scene: Scene) -> list[int]:
    ids = scene.source.trial.ordinary_ids.tolist()
    return [*ids[: mlm.OUTERMOST], *ids[-mlm.OUTERMOST :]]


def _is_never_selected(scene: Scene, token: int) -> bool:
    tokens = scene.source.once(ordinary_tokens)
    selected = tokens.selected[tokens.ids == token]
    by_chance = (1 - tokens.selected.mean()) ** len(selected)
    return not selected.any() and bool(by_chance < scene.source.alpha)


LABELS_COPIED_LATE = Cause(
    "mlm.copied_late", "the labels were copied after the masking", _labels_are_the_inputs
)
OTHER_IGNORE_LABEL = Cause(
    "mlm.ignore_label",
    "{value} means unscored. If so, declare ignore_label={value}",
    _always,
    _stray_labels,
)
LEFT_PADDING = Cause(
    "mlm.left_padding",
    'it expects no padding on the left. If rows never have any, declare padding="right"',
    _only_with_left_padding,
)
UNDECLARED_CAP = Cause(
    "mlm.cap",
    "no row gets more than {value}. If that is meant, declare max_predictions={value}",
    _always,
    _undeclared_caps,
)
PADDING_COUNTED = Cause(
    "mlm.padding_counted",
    "padding changes the count. It is right on rows without any",
    _holds_without_padding,
)
SPARED_ID = Cause(
    "mlm.spared_id",
    "id {value} is never selected. If that is meant, list it in special_ids",
    _is_never_selected,
    _outermost_ids,
)


def _other_label(scene: Scene) -> list[int]:
    return [*{label_of_continuations(scene.source)} - {scene.source.subject.is_next}]


OTHER_POLARITY = Cause(
    "nsp.polarity",
    "true continuations have the other label. If that is meant, declare is_next={value}",
    _always,
    _other_label,
)


def _undeclared_starts(scene: Scene) -> list[int]:
    firsts = _only(np.concatenate([b.inputs[b.places == 0] for b in scene.source.sample]))
    return [token for token in firsts if token not in scene.source.subject.reserved_ids]


def _shifted_by(steps: int) -> Callable[[Scene, str], bool]:
    def body(scene: Scene, _: str) -> bool:
        """Short rows fit several shifts, so it is asked of the largest batch."""
        batch: Batch = max([scene.batch, *scene.source.sample], key=lambda each: each.labels.size)
        width, scored = batch.labels.shape[1], batch.record.scored
        scored = scored & (ahead(batch.tokens, 0, width) != UNSCORED)
        fitting = (batch.labels == ahead(batch.tokens, steps, width))[scored].sum()
        return steps != batch.facts.shifts and bool(fitting > _MOSTLY * scored.sum())

    return body


def shift_as_declared(source: Any) -> str:
    """Reads on from how the labels are shifted."""
    if any("shift_labels" in batch.record.names.values() for batch in source.sample):
        return ". They are `shift_labels`, which no loss shifts"
    facts = source.facts
    return "" if "shifts" in facts.guessed else f", but shifts={facts.shifts} is declared"


def _eos_is_never_scored(scene: Scene, _: None) -> bool:
    batch, pad_id = scene.batch, scene.source.facts.pad_id
    return batch.eos_id == pad_id and not any(pad_id in b.labels for b in scene.source.sample)


UNDECLARED_BOS = Cause(
    "clm.start_token",
    "every row starts with {value}. If that is meant, declare bos_id={value}",
    _always,
    _undeclared_starts,
)
OTHER_SHIFTS = [
    Cause(
        f"clm.{words.replace(' ', '_')}",
        f"the labels are {words}{{value}}",
        _shifted_by(steps),
        lambda scene: [shift_as_declared(scene.source)],
    )
    for steps, words in _SHIFTS.items()
]
EOS_TAKEN_FOR_PADDING = Cause(
    "clm.eos_is_pad",
    "padding is told by its id, which EOS shares. No EOS is ever scored",
    _eos_is_never_scored,
)
BOTH_OR_NEITHER = Cause(
    "clm.both_or_neither",
    "the batcher and the loss both {value} the labels",
    lambda scene, _: scene.source.fitting(scene.case, not scene.source.subject.shifts),
    lambda scene: ["shift" if scene.source.subject.shifts else "leave it to the other to shift"],
)

TOKENS_DRAWN_SINGLY = Cause(
    "span.single_draws",
    "each token has a draw of its own. If that is meant, declare mean_span=1",
    lambda scene, _: (
        scene.source.subject.mean_span > 1 and scene.source.once(SpanLengths).own_draws.held
    ),
)
