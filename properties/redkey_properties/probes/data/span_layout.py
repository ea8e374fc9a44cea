"""The layout of one span-corrupted example, as far as it shows without the original text."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from redkey_impl.objectives import Flags, Ids
from redkey_properties.engine.findings import Finding, failed
from redkey_properties.probes.data.returned import excerpt, first_difference


@dataclass(frozen=True)
class Layout:
    """The rows are without their padding."""

    source: Ids
    target: Ids
    decoder_input: Ids | None
    sentinels: Ids
    eos_id: int | None

    @property
    def shown(self) -> dict[str, Ids]:
        return {"source": self.source, "target": self.target}

    def breach(self, message: str, column: int | None = None) -> Finding:
        return failed(message, excerpt(self.shown, column))

    @cached_property
    def marks(self) -> tuple[Flags, Flags]:
        """Where source and target hold sentinels."""
        marks = np.isin(np.concatenate([self.source, self.target]), self.sentinels)
        return marks[: len(self.source)], marks[len(self.source) :]

    @cached_property
    def spans(self) -> int:
        return int(self.marks[0].sum())

    @property
    def source_ends(self) -> bool:
        return self.eos_id in self.source[-1:]

    @property
    def opens(self) -> bool:
        """Whether the target starts with a sentinel, or has no span to announce."""
        return bool(self.marks[1][:1].any() or not self.spans)

    @property
    def closes(self) -> bool:
        return int(self.marks[1].sum()) == self.spans + self.opens


def eos_rule(example: Layout) -> Finding | None:
    if example.eos_id not in example.target[-1:]:
        return example.breach(f"The target does not end in EOS ({example.eos_id}).")
    for name, row in ("source", example.source), ("target", example.target):
        if example.eos_id in row[:-1]:
            column = int((row == example.eos_id).argmax())
            return example.breach(f"The {name} has EOS before its end.", column)
    return None


def sentinel_rule(example: Layout) -> Finding | None:
    rows = {"source": example.source, "target": example.target}
    for (name, row), marks in zip(rows.items(), example.marks, strict=True):
        columns = np.flatnonzero(marks)
        wrong = first_difference(row[columns], example.sentinels[: len(columns)])
        if wrong == len(example.sentinels):
            message = f"The {name} needs {len(columns)} sentinels, but there are {wrong}."
            return example.breach(message, columns[wrong])
        if wrong is not None:
            message = f"Sentinel {wrong} of the {name} should be {example.sentinels[wrong]}."
            return example.breach(message, columns[wrong])
        if len(touching := columns[1:][np.diff(columns) == 1]):
            gap = "no kept token between them" if name == "source" else "an empty span"
            return example.breach(f"Two sentinels of the {name} have {gap}.", touching[0])
    if not example.opens and not example.marks[0][0]:
        return example.breach("The target does not start with the first span's sentinel.", 0)
    in_target = int(example.marks[1].sum())
    if in_target - example.opens not in (example.spans - 1, example.spans):
        message = f"The source has {example.spans} sentinels, but the target has {in_target}."
        return example.breach(message)
    return _last_sentinel_rule(example)


def _last_sentinel_rule(example: Layout) -> Finding | None:
    """The target's last sentinel either closes it, or announces the last span."""
    columns = np.flatnonzero(example.marks[1])
    if example.eos_id is None or not len(columns):
        return None
    following = len(example.target) - columns[-1] - 1 - (example.target[-1] == example.eos_id)
    if example.closes and following:
        return example.breach("The target goes on after its closing sentinel.", columns[-1])
    if not example.closes and not following:
        return example.breach("The target's last span is empty.", columns[-1])
    return None


def decoder_input_rule(example: Layout, start_id: int | None) -> Finding | None:
    given, target = example.decoder_input, example.target
    if given is None or not len(target):
        return None
    start = given[:1] if start_id is None else [start_id]
    column = first_difference(given[: len(target)], np.concatenate([start, target[:-1]]))
    if column is None:
        return None
    message = f"At position {column}, the decoder's input is not the target moved right by one."
    if column == 0:
        message = f"The decoder's input should start with {start_id}."
    return failed(message, excerpt({"target": target, "decoder input": given}, column))
