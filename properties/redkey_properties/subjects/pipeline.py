"""The steps from a text to its answer. A cause is one of them done otherwise."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from redkey_spec.claims.text import Item, parts
from redkey_spec.inputs import Floats, Ids, Mask, ModelInputs

POOLINGS: dict[str, Callable[[Floats], Any]] = {  # [T,D] -> [D], by sentence-transformers' names
    "mean": lambda states: states.mean(0),
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "lasttoken": lambda states: states[-1],
    "mean_sqrt_len": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, weights=1 + np.arange(len(states))),
}
ACTIVATIONS: dict[str, Callable[[Floats], Any]] = {  # [...,D]
    "Identity": lambda logits: logits,
    "Sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),
    "Tanh": np.tanh,
    "Softmax": lambda logits: np.exp(ACTIVATIONS["LogSoftmax"](logits)),
    "LogSoftmax": lambda logits: logits - np.logaddexp.reduce(logits, -1, keepdims=True),
}


def normalised(vectors: Floats) -> Floats:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12))


@dataclass(frozen=True)
class Steps:
    """Those before and after the model, as its files ask for them."""

    prompt: str = ""
    lowercase: bool = False
    max_length: int | None = None  # in tokens; a longer text is cut
    pooling: str = "mean"
    normalize: bool = False
    width: int | None = None  # the vector is cut to this, after it is normalised
    activation: str = "Identity"
    prompts: Sequence[str] = ()  # all that its files know

    def answer(self, states: Floats) -> Floats:
        """[T,D] -> [D]"""
        vector = ACTIVATIONS[self.activation](POOLINGS[self.pooling](states))
        return np.asarray((normalised(vector) if self.normalize else vector)[: self.width])


@dataclass(frozen=True, kw_only=True)
class Pipeline(Steps):
    # Of a text, a second one or None, and whether special tokens are added: ids and segments.
    encode: Any = None
    # Of ids, keep and segments [1,T]: hidden states [T,D], or a head's logits at each token.
    states: Callable[[Ids, Mask, Ids], Floats]
    chat: Callable[[Sequence[str]], str] | None = None  # of turns, the user's first
    pad_id: int = 0
    # These are only ever changed by mistake.
    special_tokens: bool = True
    segments: bool = True
    mask: bool = True
    pooled_padding: int = 0  # the length to which a row is padded, all of which is pooled

    def predict(self, texts: Sequence[Item]) -> Floats:
        """[B,D]. Each text runs alone, so that nothing here can be wrong about a batch."""
        return np.stack([self._of_a_text(*parts(item)) for item in texts])

    def of_ids(self, inputs: ModelInputs) -> Floats:
        rows = map(inputs.alone, range(len(inputs.ids)))
        return np.stack([self._of_a_row(row.ids[0], row.segments[0]) for row in rows])

    def _of_a_text(self, text: str, second: str | None = None) -> Floats:
        text = self.prompt + text
        if self.lowercase:
            text, second = text.lower(), second and second.lower()
        ids, segments = self.encode(text, second, self.special_tokens)
        return self._of_a_row(np.array(ids, np.int64), np.array(segments, np.int64))

    def _of_a_row(self, ids: Ids, segments: Ids) -> Floats:
        padding = 0, max(self.pooled_padding - len(ids), 0)
        keep = np.pad(np.ones(len(ids), bool), padding, constant_values=not self.mask)
        ids, segments = np.pad(ids, padding, constant_values=self.pad_id), np.pad(segments, padding)
        return self.answer(self.states(ids[None], keep[None], segments[None] * self.segments))
