"""The checkpoints as files, for test suites that have no Python."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from redkey_properties.ports.checkpoints.checkpoint import (
    CheckpointSuite,
    DesignedCheckpoint,
    InputShape,
)
from redkey_properties.ports.harness.comparison import OracleOutput
from redkey_properties.ports.harness.published import plan
from redkey_properties.ports.oracles.oracle import real_tokens
from redkey_spec.precision import PRECISIONS

FORMAT = 1
MANIFEST = "cases.json"
# Each case, and the optional arguments that it has.
_PLAIN: dict[str, list[str]] = {"plain": []}
_PADDED = {"padded": ["keep", "source_keep", "segments"]}


def export(suite: CheckpointSuite, folder: Path) -> list[dict[str, Any]]:
    """Write each checkpoint with its cases beside it, and then the list of all cases."""
    ordinary, options = suite.ordinary(), suite.options()
    ids = tuple(ordinary.outline.text_ids(told_of_padding=False))
    every_id = InputShape(bare=True, rows=len(ids) // 4, ids=ids)
    checkpoints = [
        *suite.values(),
        replace(ordinary, name="ids", about="special and ordinary ids", shape=every_id),
        *options,
        *_in_forms([each for each in suite.defaults() if not each.costly], options),
    ]
    cases = [case for checkpoint in checkpoints for case in _write(checkpoint, folder)]
    manifest = {"format": FORMAT, "family": suite.family, "seed": suite.seed, "cases": cases}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return cases


def _in_forms(
    defaults: Sequence[DesignedCheckpoint], options: Sequence[DesignedCheckpoint]
) -> Iterator[DesignedCheckpoint]:
    for number, (checkpoint, form) in enumerate(plan(defaults, options), 1):
        about = f"{checkpoint.about}, and config.json {form.about}"
        yield replace(checkpoint.in_form(form, form.edits), name=f"form-{number}", about=about)


def _write(checkpoint: DesignedCheckpoint, folder: Path) -> Iterator[dict[str, Any]]:
    checkpoint.write(folder / checkpoint.name)
    for case, named in (_PLAIN if checkpoint.shape.bare else _PLAIN | _PADDED).items():
        inputs = checkpoint.inputs(named)
        hidden = OracleOutput(checkpoint, inputs, logits=False)
        references = {"hidden": hidden}
        if checkpoint.outline.head_width:
            references["logits"] = replace(hidden, logits=True)
        keep, tensors = real_tokens(inputs), dict(inputs)
        for output, reference in references.items():
            tensors[output] = np.zeros((*keep.shape, reference.exact.shape[1]))
            tensors[output][keep] = reference.exact
        file = f"{checkpoint.name}/{case}.case"  # a loader may take every *.safetensors for weights
        save_file(tensors, folder / file)
        yield {
            "checkpoint": checkpoint.name,
            "about": checkpoint.about,
            "may_refuse": checkpoint.may_refuse,
            "file": file,
            "inputs": list(inputs),
            "tolerance": {output: _tolerances(each) for output, each in references.items()},
        }


def _tolerances(expected: OracleOutput) -> dict[str, float]:
    return {name: expected.noise(name).bound for name in PRECISIONS}
