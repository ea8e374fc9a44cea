"""Reading every row of the token table, and telling which of them are wrong."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.models.harness.calls import ModelCalls
from redkey_properties.ports.checkpoints.checkpoint import (
    LEAST_TOKENS,
    DesignedCheckpoint,
    InputShape,
)
from redkey_properties.ports.harness import calls
from redkey_properties.ports.harness.caller import PortCaller, PortCase
from redkey_properties.ports.harness.comparison import Comparison
from redkey_properties.ports.harness.loading import ordinary_model
from redkey_properties.ports.oracles.oracle import Arguments, token_ids
from redkey_properties.subjects.port import Port
from redkey_spec.results import few

# By profile: every id is run if that gives no more numbers. 32,000 logits for each are 2**30.
_MOST_OUTPUTS = (2**24, 2**30, 2**35)
_ROW, _BATCH = 16, 24  # ids in a row, and rows in a batch
_COLUMNS = 256  # that are looked at to rank rows: a wrong embedding moves them all
_FEW_IDS = 512  # a vocabulary of which each id is run alone
_FEW = 1 / 8  # of the ids
_STANDS_OUT = 8  # times the usual error


class EveryId(PortCaller):
    """Runs the whole vocabulary on the ordinary checkpoint, or a sample if that costs too much."""

    def __init__(self, trial: Trial[Port]) -> None:
        super().__init__(trial)
        self._earlier = self.comparisons(map(PortCase, self.usual))
        outline = self.ordinary.outline
        width = max((each.outputs.shape[1] for each in self._earlier), default=0)
        self._ids = self._every = {*outline.text_ids(calls.takes_padding(ordinary_model(trial)))}
        if outline.large or len(self._every) * width > trial.effort(*_MOST_OUTPUTS):
            drawn = trial.rng.choice(sorted(self._every), LEAST_TOKENS).tolist()
            self._ids = self._every & {*drawn, *outline.reserved_ids, *self.subject.special_ids}

    def furthest_off(self) -> list[PortCase]:
        """A batch of the ids whose row was furthest off.

        There each fills many slots, so that one wrong id outweighs even a coarse format's rounding.
        """
        try:
            worst = self._worst_row(self._ids)
        except Stop:
            if not (declared := self._ids & {*self.subject.special_ids}):
                raise
            self._ids = self._ids - declared  # it has said that it does not take them
            worst = self._worst_row(self._ids)
        about, shape = "special and ordinary ids", InputShape(ids=tuple(worst.tolist()))
        return [PortCase(replace(self.ordinary, name="ids", about=about, shape=shape))]

    @property
    def coverage(self) -> str:
        seen = self._ids.union(*(token_ids(c.expected.inputs).tolist() for c in self._earlier))
        count = f"{len(seen):,} of its {self.ordinary.outline.vocab_size:,}"
        return f"It was compared on {count} ids." if self._every - seen else ""

    def _worst_row(self, ids: Collection[int]) -> Array:
        length = min(_ROW, self.ordinary.outline.max_length - 1)
        rows = np.resize(self.trial.rng.permutation(sorted(ids)), (-(-len(ids) // length), length))
        errors = []
        with self.loaded(self.ordinary) as model:
            for batch in np.array_split(rows, -(-len(rows) // _BATCH)):
                gaps = _gaps(model, self.ordinary, batch, _COLUMNS)
                errors += np.square(gaps).mean(axis=(1, 2)).tolist()
        return np.asarray(rows[np.argmax(errors)])  # what is not a number counts as the largest


def wrong_ids(port: PortCaller, comparison: Comparison) -> str:
    """In words, the few ids that depart in a row of their own, or whose logits do in any row."""
    checkpoint, outline = comparison.checkpoint, comparison.checkpoint.outline
    try:
        with port.loaded(checkpoint) as model:
            ids = np.array(outline.text_ids(calls.takes_padding(model.subject)))
            if len(ids) > _FEW_IDS:
                given = token_ids(comparison.expected.inputs)
                ids = np.intersect1d(ids, [*given, *model.subject.special_ids])
            gaps = abs(_gaps(model, checkpoint, ids[:, None]))[:, -1]  # [N, D]
    except Stop:  # a port need not take a row of one special token
        return ""

    def standing_out(errors: Array) -> Array:
        errors = np.nan_to_num(errors, nan=np.inf)
        bound = comparison.noise.bound * comparison.expected.size
        return np.flatnonzero(errors > max(_STANDS_OUT * np.median(errors), bound))

    wrong = {*ids[standing_out(np.median(gaps, axis=1))].tolist()}
    if gaps.shape[1] == outline.vocab_size:
        wrong |= {*standing_out(np.median(gaps, axis=0)).tolist()}
    if not 0 < len(wrong) <= len(ids) * _FEW:  # more would point to no row of a table
        return ""
    return f"Look at these ids, whose outputs stand out: {few([str(i) for i in sorted(wrong)])}."


def _gaps(
    model: ModelCalls, checkpoint: DesignedCheckpoint, rows: Array, columns: int | None = None
) -> Array:
    """The port's outputs on these rows, less the oracle's: [rows, outputs of each, columns]."""
    outline, inputs = checkpoint.outline, Arguments(ids=rows)
    if len(outline.stacks) == 2:
        inputs = {"source": rows, "target": np.insert(rows, 0, outline.start_id or 0, axis=1)}
    outputs = calls.outputs_of(calls.forward(model, inputs), inputs, outline)
    logits = calls.are_logits(outputs, inputs, outline)
    expected = checkpoint.oracle.outputs(inputs, logits, precision="float32")
    gaps = outputs[:, :columns] - expected[:, :columns]
    return gaps.reshape(len(rows), -1, gaps.shape[1])
