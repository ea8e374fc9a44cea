"""How examples are laid out for an architecture and an interface, and how a model scores them."""

from typing import NamedTuple

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models import AnyModel, Bert, TextToText
from redkey_impl.objectives.next_token import next_token_batch, pad
from redkey_properties.lab import grammar
from redkey_properties.lab.experiment import Experiment
from redkey_properties.lab.objectives import TaskExample
from redkey_properties.lab.tokenisers import BOS, PAD, TOKENISERS
from redkey_spec.facts import UNSCORED
from redkey_spec.visibility import reads

_ABSENT = -1  # pads a row until `keep` is read off it: masking can put any real id in a row


class TaskBatch(NamedTuple):
    ids: Ids  # [B,T]
    keep: Mask  # [B,T]
    labels: Ids  # [B,T], or a classifier's [B,1]
    source: Ids | None = None  # [B,S], for an encoder-decoder
    visible: Mask | None = None  # [B,T,T], in place of the stack's own rule

    def take(self, rows: Ids) -> "TaskBatch":
        return TaskBatch._make(None if part is None else part[rows] for part in self)


def lay_out(experiment: Experiment, examples: list[TaskExample]) -> TaskBatch:
    """Every row opens with BOS, which also serves an encoder as its CLS."""
    sources = [np.concatenate(([BOS], example.source)) for example in examples]
    targets = [example.target for example in examples]
    return _LAYOUTS[experiment.interface](experiment, sources, targets)


def _classifier(experiment: Experiment, sources: list[Ids], targets: list[Ids]) -> TaskBatch:
    words = TOKENISERS[experiment.tokeniser].words
    classes = [[grammar.COLOURS.index(words(target)[0])] for target in targets]
    return _batch(pad(sources, _ABSENT), np.array(classes))


def _fill_in(experiment: Experiment, sources: list[Ids], targets: list[Ids]) -> TaskBatch:
    return _batch(pad(sources, _ABSENT), np.insert(pad(targets, UNSCORED), 0, UNSCORED, axis=1))


def _generation(experiment: Experiment, sources: list[Ids], targets: list[Ids]) -> TaskBatch:
    if experiment.architecture == "encoder-decoder":
        rows = [np.concatenate(([BOS], target)) for target in targets]
        return _batch(*next_token_batch(rows, pad_id=_ABSENT))._replace(source=pad(sources, PAD))

    rows = [np.concatenate(pair) for pair in zip(sources, targets, strict=True)]
    batch = _batch(*next_token_batch(rows, pad_id=_ABSENT))
    slots, prefix = np.arange(batch.ids.shape[1]), np.array([[len(row)] for row in sources])
    if experiment.scored == "target":
        batch.labels[slots < prefix - 1] = UNSCORED
    if experiment.visibility == "prefix":
        visible = np.stack([reads(slots[:, None], slots, causal=True, prefix=n) for n in prefix])
        return batch._replace(visible=visible)
    return batch


_LAYOUTS = {"classifier": _classifier, "fill-in": _fill_in, "generation": _generation}


def _batch(ids: Ids, labels: Ids) -> TaskBatch:
    keep = ids != _ABSENT
    return TaskBatch(np.where(keep, ids, PAD), keep, labels)


def logits(model: AnyModel, batch: TaskBatch) -> Array:
    """A row of scores for each of the batch's labels: [B,T,V], or a classifier's [B,1,classes]."""
    if isinstance(model, TextToText):
        assert batch.source is not None
        return model.forward(batch.source, batch.ids, batch.source != PAD, batch.keep)
    hidden = model.hidden(batch.ids, batch.keep, visible=batch.visible)
    if model.config.has_lm_head:
        return model.logits(hidden)
    scores = (
        model.classify(hidden) if isinstance(model, Bert) else model.classify(hidden, batch.keep)
    )
    return scores.reshape(len(hidden), 1, -1)
