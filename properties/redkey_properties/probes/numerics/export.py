"""The exhibits as files, for test suites that have no Python."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from redkey_properties.probes.numerics.checkpoints import Exhibit
from redkey_properties.probes.numerics.comparison import ALLOWANCE, Question, real_tokens
from redkey_properties.probes.numerics.suite import Designs
from redkey_spec.precision import PRECISIONS

FORMAT = 1
MANIFEST = "cases.json"
_CASES = {"plain": (), "padded": ("keep", "source_keep", "segments")}


def export(designs: Designs, folder: Path) -> list[dict[str, Any]]:
    """Write each checkpoint with its cases beside it, and then the list of all cases."""
    exhibits = [*designs.values(), *designs.options()]
    cases = [case for exhibit in exhibits for case in _write(exhibit, folder)]
    manifest = {"format": FORMAT, "family": designs.family, "seed": designs.seed, "cases": cases}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    return cases


def _write(exhibit: Exhibit, folder: Path) -> Iterator[dict[str, Any]]:
    exhibit.write(folder / exhibit.name)
    for case, named in list(_CASES.items())[: 1 if exhibit.shape.bare else None]:
        inputs = exhibit.inputs(named)
        hidden = Question(exhibit, inputs, logits=False)
        questions = {"hidden": hidden, "logits": replace(hidden, logits=True)}
        keep, tensors = real_tokens(inputs), dict(inputs)
        for output, question in questions.items():
            tensors[output] = np.zeros((*keep.shape, question.exact.shape[1]))
            tensors[output][keep] = question.exact
        file = f"{exhibit.name}/{case}.case"  # a loader may take every *.safetensors for weights
        save_file(tensors, folder / file)
        yield {
            "checkpoint": exhibit.name,
            "about": exhibit.about,
            "file": file,
            "inputs": list(inputs),
            "tolerance": {
                output: {name: ALLOWANCE * question.noise(name) for name in PRECISIONS}
                for output, question in questions.items()
            },
        }
