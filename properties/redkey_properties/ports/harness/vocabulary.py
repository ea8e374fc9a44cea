"""Reading every row of the token table, and telling which of them are wrong."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from redkey_impl.arrays import Array
from redkey_properties.engine.findings import Stop
from redkey_properties.engine.trial import Trial
from redkey_properties.ports.checkpoints.checkpoint import DesignedCheckpoint, InputShape
from redkey_properties.ports.harness import calls
from redkey_properties.ports.harness.comparison import Comparison
from redkey_properties.ports.harness.loading import loaded
from redkey_properties.ports.oracles.oracle import Arguments, token_ids
from redkey_properties.subjects.models import Model
from redkey_properties.subjects.port import Port
from redkey_spec.results import few

_ROW, _BATCH = 16, 24  # ids in a row, and rows in a batch
_COLUMNS = 256  # that are looked at to rank rows: a wrong embedding moves them all
_FEW_IDS = 512  # a vocabulary of which each id is run alone
_FEW = 1 / 8  # of the ids
_STANDS_OUT = 8  # times the usual error


def most_telling(
    trial: Trial[Model], checkpoint: DesignedCheckpoint, ids: Collection[int]
) -> DesignedCheckpoint:
    """Run all these ids, and give the checkpoint a batch of those whose row was furthest off.

    There each fills many slots, so that one wrong id outweighs even a coarse format's rounding.
    """
    length = min(_ROW, checkpoint.outline.max_length - 1)
    rows = np.resize(trial.rng.permutation(list(ids)), (-(-len(ids) // length), length))
    errors = []
    for batch in np.array_split(rows, -(-len(rows) // _BATCH)):
        gaps = _gaps(trial, checkpoint, batch, _COLUMNS)
        errors += np.square(gaps).mean(axis=(1, 2)).tolist()
    worst = rows[np.argmax(errors)]  # what is not a number counts as the largest
    about = "special and ordinary ids"
    return replace(checkpoint, name="ids", about=about, shape=InputShape(ids=tuple(worst.tolist())))


def wrong_ids(trial: Trial[Port], comparison: Comparison) -> str:
    """In words, the few ids that depart in a row of their own, or whose logits do in any row."""
    checkpoint, outline = comparison.checkpoint, comparison.checkpoint.outline
    try:
        with loaded(trial, checkpoint) as model:
            ids = np.array(outline.text_ids(calls.takes_padding(model)))
            if len(ids) > _FEW_IDS:
                given = token_ids(comparison.expected.inputs)
                ids = np.intersect1d(ids, [*given, *model.special_ids])
            gaps = abs(_gaps(trial.for_subject(model), checkpoint, ids[:, None]))[:, -1]  # [N, D]
    except Stop:  # a port need not take a row of one special token
        return ""

    def standing_out(errors: Array) -> Array:
        errors = np.nan_to_num(errors, nan=np.inf)
        bound = comparison.bound * comparison.expected.size
        return np.flatnonzero(errors > max(_STANDS_OUT * np.median(errors), bound))

    wrong = {*ids[standing_out(np.median(gaps, axis=1))].tolist()}
    if gaps.shape[1] == outline.vocab_size:
        wrong |= {*standing_out(np.median(gaps, axis=0)).tolist()}
    if not 0 < len(wrong) <= len(ids) * _FEW:  # more would point to no row of a table
        return ""
    return f"Look at these ids, whose outputs stand out: {few([str(i) for i in sorted(wrong)])}."


def _gaps(
    trial: Trial[Model],
    checkpoint: DesignedCheckpoint,
    rows: Array,
    columns: int | None = None,
) -> Array:
    """The port's outputs on these rows, less the oracle's: [rows, outputs of each, columns]."""
    outline, inputs = checkpoint.outline, Arguments(ids=rows)
    if len(outline.stacks) == 2:
        inputs = {"source": rows, "target": np.insert(rows, 0, outline.start_id or 0, axis=1)}
    outputs = calls.outputs_of(calls.call_forward(trial, inputs), inputs, outline)
    logits = calls.are_logits(outputs, inputs, outline)
    expected = checkpoint.oracle.outputs(inputs, logits, precision="float32")
    gaps = outputs[:, :columns] - expected[:, :columns]
    return gaps.reshape(len(rows), -1, gaps.shape[1])
