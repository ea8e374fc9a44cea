"""All that the comparison and the search for a cause know of an oracle."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from redkey_impl.arrays import Array, Mask, Weights
from redkey_properties.engine.noise import Gap
from redkey_properties.inside.watching import See
from redkey_properties.ports.causes.table import Fault, ModelCause
from redkey_properties.ports.oracles.forms import Form, Settings
from redkey_spec.inputs import ModelInputs

Arguments = dict[str, Array]  # by the names of `forward`'s arguments; padding is on the right

LARGE = 5_000_000  # parameters; beyond it, each checkpoint and each pass costs real time


def gap(exact: Array, outputs: Array) -> float:
    """Between two outputs, each as one vector."""
    return float(Gap()(exact.ravel(), outputs.ravel()))


def real_tokens(inputs: Arguments) -> Mask:
    ids = inputs["target" if "target" in inputs else "ids"]
    return np.asarray(inputs.get("keep", np.ones(ids.shape, bool)))


def token_ids(inputs: Arguments) -> Array:
    """Each that they hold, once."""
    given = (inputs[name].ravel() for name in inputs.keys() & {"ids", "source", "target"})
    return np.unique(np.concatenate([*given]))


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What is known of a model without running it."""

    stacks: Mapping[str, int]  # the number of layers in its "encoder", its "decoder", or both
    vocab_size: int
    max_length: int
    width: int  # of its final hidden states
    heads: int
    parameters: int
    arguments: Collection[str]  # which of keep, source_keep, positions and segments it understands
    head_width: int = 0  # the number of logits; 0 if it has no head
    pooled: bool = False  # whether its head gives one output for a whole row
    routed: bool = False  # whether tokens choose among experts, so that near ties move them far
    pad_id: int | None = None
    start_id: int | None = None
    eos_id: int | None = None
    special_ids: Collection[int] = ()  # any others that are no ordinary tokens
    # Those that the model itself does not take for text: an image's placeholder, or RoBERTa's pad.
    not_text: Collection[int] = ()
    # Keywords of a model that bound what it reads, such as `window`.
    reach: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        """Of its first stack."""
        return next(iter(self.stacks.values()))

    @property
    def large(self) -> bool:
        return self.parameters > LARGE

    @property
    def reserved_ids(self) -> set[int]:
        return {i for i in (*self.special_ids, self.pad_id, self.start_id) if i is not None}

    def text_ids(self, told_of_padding: bool) -> list[int]:
        """All that a text may hold. A port that is not told of padding may go by the pad id."""
        padding = () if told_of_padding or self.pad_id == self.eos_id else (self.pad_id,)
        others = {*self.not_text, *padding}
        return [token for token in range(self.vocab_size) if token not in others]


def is_routed(modules: Iterable[str]) -> bool:
    """By their names. An indexer chooses keys, with the same near ties as a router."""
    words = "expert", "router", "moe", "indexer"
    return any(word in name.lower() for name in modules for word in words)


class Oracle(ABC):
    """One model with its weights."""

    NAME: ClassVar[str]  # completes "Outputs are 1e-2 from ..."

    @property
    @abstractmethod
    def outline(self) -> Outline: ...

    @property
    @abstractmethod
    def config(self) -> Any:
        """What its causes read."""

    @property
    @abstractmethod
    def settings(self) -> Settings:
        """Its config.json."""

    @property
    @abstractmethod
    def forms(self) -> Sequence[Form]:
        """The other ways in which that is published."""

    @property
    @abstractmethod
    def causes(self) -> Sequence[ModelCause]:
        """Those of the table that it has a body for, each with that body."""

    @property
    @abstractmethod
    def names(self) -> Collection[str]:
        """What the patterns of its causes are matched against."""

    @abstractmethod
    def outputs(
        self,
        inputs: Arguments,
        logits: bool,
        faults: Sequence[Fault] = (),
        precision: str = "",
        see: See | None = None,
    ) -> Array:
        """Logits or final hidden states [real tokens, D], or a pooled head's logits [rows, D].

        They are computed in float64, or as an honest port of that precision would compute them.
        `see` is shown each tensor.
        """

    def on_a_row(
        self,
        inputs: ModelInputs,
        precision: str,
        see: See,
        faults: Sequence[Fault] = (),
        logits: bool = True,
    ) -> Array:
        """[1,T,D] for one plain row."""
        has_source = len(self.outline.stacks) == 2
        row = {"source": inputs.source, "target": inputs.ids} if has_source else {"ids": inputs.ids}
        logits = logits and bool(self.outline.head_width)
        return self.outputs(row, logits, faults, precision, see)[None]

    @abstractmethod
    def states(self, inputs: Arguments, precision: str = "") -> dict[str, Array]:
        """Hidden states [B,T,D], in order: "encoder.embeddings", "encoder.0", ..., "encoder.last".

        The last is after any final norm. There may be none.
        """

    @abstractmethod
    def telling_faults(self) -> dict[str, Fault]:
        """In words, a few from the subtlest up, by which to say what a coarse format hides."""

    @abstractmethod
    def with_weights(self, change: Callable[[Weights], Weights]) -> Self: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write config.json and model.safetensors."""
