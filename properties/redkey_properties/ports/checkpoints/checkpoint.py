"""A checkpoint that a port is given, and the inputs that go with it."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from redkey_impl.arrays import Weights
from redkey_properties.engine.noise import Noise, of_a_network
from redkey_properties.ports.causes.table import FaultSet
from redkey_properties.ports.checkpoints.tokenizer import write_tokenizer
from redkey_properties.ports.oracles.forms import Form, edited
from redkey_properties.ports.oracles.oracle import Arguments, Oracle, Outline
from redkey_spec.precision import PRECISIONS

LEAST_TOKENS = 160  # over fewer, one implementation's rounding says too little about another's
_LEAST_POOLED_ROWS = 24  # likewise, where a whole row gives only a few logits
_REAL_SHARE = 0.75  # of a padded batch, whose rows run from full to half
_LARGEST_TILE = 256
_COSTLY = 2048  # tokens in a row, beyond which a pass takes about a second


class InputShape(NamedTuple):
    length: int = 24
    source: int = 19
    bare: bool = False  # no padding, and no argument that `forward` can do without
    rows: int = 1  # at least
    ids: tuple[int, ...] = ()  # that its rows are made of, if not the ordinary ones


def whole_tiles(max_length: int) -> InputShape:
    """Rows that end with a full tile, of any usual size that fits in them."""
    length = 2 ** (min(max_length, _LARGEST_TILE).bit_length() - 1)
    return InputShape(length, length, bare=True)


@dataclass(frozen=True, eq=False)
class DesignedCheckpoint:
    name: str
    about: str  # completes "the checkpoint with ..."
    oracle: Oracle
    seed: int  # of its inputs
    shape: InputShape
    noise_factor: float = 1  # above 1 if a few tokens make most of the noise
    folder: Path | None = None  # of the user's own checkpoint, which is never written
    least_noise: float = 2**-26  # a very small model may happen not to round at all
    # If it moves an option: what ignoring that would be. Empty if the tensors' shapes forbid it.
    ignored: FaultSet = ()
    may_refuse: bool = False  # whether a port may raise on it, as its option is a rare one
    form: Form | None = None  # of its config.json, if that is not the oracle's own
    is_for_its_form: bool = False  # even if none of that form's edits is left

    @property
    def outline(self) -> Outline:
        return self.oracle.outline

    @property
    def costly(self) -> bool:
        return self.shape.length > _COSTLY

    @property
    def title(self) -> str:
        outline = self.outline
        depth = " + ".join(map(str, outline.stacks.values()))
        layers = "1 layer" if depth == "1" else f"{depth} layers"
        heads = {0: "", 1: ", 1 head"}.get(outline.heads, f", {outline.heads} heads")
        return f"the checkpoint with {self.about} ({layers}, width {outline.width}{heads})"

    def noise(self, precision: str, rounding: float) -> Noise:
        """`rounding` is how far that precision takes the oracle from float64."""
        declared, outline = PRECISIONS[precision], self.outline
        near_ties = of_a_network(sum(outline.stacks.values())) if outline.routed else {}
        least = declared.allowance * self.least_noise
        return Noise.emulated(declared, lambda: self.noise_factor * rounding, least, **near_ties)

    def in_form(self, form: Form, keys: Collection[str]) -> "DesignedCheckpoint":
        """With these of the form's edits."""
        edits = {key: value for key, value in form.edits.items() if key in keys}
        part = form._replace(edits=edits) if edits else None
        return replace(self, form=part, is_for_its_form=True, may_refuse=True)

    def has_the_files_of(self, other: "DesignedCheckpoint") -> bool:
        return self.oracle is other.oracle and self.form == other.form

    def inputs(self, named: Collection[str], special_ids: Collection[int] = ()) -> Arguments:
        """Rows for a `forward` that names these arguments, with padding only if it can be told."""
        outline, rng = self.outline, np.random.default_rng(self.seed)
        named = () if self.shape.bare else {*named} & {*outline.arguments}
        pad_id = outline.pad_id or 0
        ordinary = np.setdiff1d(range(outline.vocab_size), [*special_ids, *outline.reserved_ids])
        ordinary = np.array(self.shape.ids) if self.shape.ids else ordinary
        length, source = (min(size, outline.max_length) for size in self.shape[:2])
        rows = max(math.ceil(LEAST_TOKENS / (_REAL_SHARE * length)), self.shape.rows)
        if outline.pooled:
            rows = max(rows, _LEAST_POOLED_ROWS)

        def tokens(name: str, keep_name: str, length: int) -> Arguments:
            ids = rng.choice(ordinary, (rows, length))
            if self.shape.ids:  # each as often as any other
                ids = rng.permutation(np.resize(ordinary, ids.size)).reshape(ids.shape)
            # A table is most often wrong at its ends. The first row has no padding.
            ids[0, [length // 3, 2 * length // 3]] = ordinary[[0, -1]]
            if keep_name not in named:
                return {name: ids}
            keep = np.arange(length) < np.linspace(length, length / 2, rows)[:, None]
            return {name: np.where(keep, ids, pad_id), keep_name: keep}

        if len(outline.stacks) == 2:
            inputs = tokens("source", "source_keep", source) | tokens("target", "keep", length)
            inputs["target"][:, 0] = outline.start_id or 0
            return inputs
        inputs = tokens("ids", "keep", length)
        if "segments" in named:
            second = np.arange(length) >= rng.integers(1, length // 2 + 1, (rows, 1))
            inputs["segments"] = second.astype(np.int64)
        return inputs

    def write(self, folder: Path) -> Path:
        self.oracle.save(folder)
        write_tokenizer(folder, self.outline)
        if self.form:
            path = folder / "config.json"
            settings = edited(json.loads(path.read_text()), self.form.edits)
            path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
        return folder

    def altered(self, name: str, change: Callable[[Weights], Weights]) -> "DesignedCheckpoint":
        return replace(self, name=name, oracle=self.oracle.with_weights(change))


class CheckpointSuite(ABC):
    """Which checkpoints a port is given. Each brings out faults that the others would hide."""

    family: str
    seed: int

    def seed_for(self, name: str) -> int:
        """A stream for each name, so that one more checkpoint changes none of the others."""
        return int(np.random.default_rng([self.seed, *name.encode()]).integers(2**62))

    @abstractmethod
    def outline(self) -> Outline:
        """Of a model of the port's kind. It is asked for before any claim is tried."""

    @abstractmethod
    def ordinary(self) -> DesignedCheckpoint:
        """The model on which the black-box claims are tried."""

    @abstractmethod
    def values(self) -> list[DesignedCheckpoint]:
        """The family's usual options, at several sizes and scales. The simplest is first."""

    @abstractmethod
    def options(self) -> list[DesignedCheckpoint]:
        """Each moves an option off the family's default."""

    @abstractmethod
    def defaults(self) -> list[DesignedCheckpoint]:
        """Between them, each key but those of the largest sizes has transformers' default."""
