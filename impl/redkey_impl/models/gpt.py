"""GPT: a decoder alone, in which a token reads itself and its past.

GPT-1 normalises after each sub-layer; GPT-2 before each, and once more at the end.
"""

from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Ids, Mask
from redkey_impl.models.blocks import Cache, Transformer
from redkey_impl.models.greedy import greedy, last_real


class Gpt(Transformer):
    def forward(
        self, ids: Ids, keep: Mask | None = None, positions: Ids | None = None, **options: Any
    ) -> Array:
        """[B, T] -> [B, T, V]. The options are those of `run`."""
        return self.head(self.hidden(ids, keep, positions, **options))

    def hidden(self, ids: Ids, *inputs: Any, **options: Any) -> Array:
        """[B, T] -> [B, T, D]"""
        return self.run("decoder", ids, *inputs, **options).hidden

    def embed(self, stack: str, tokens: Array, positions: Ids, segments: Ids | None) -> Array:
        return tokens + self.position_vectors(stack, positions)

    def step(
        self,
        ids: Ids,
        state: Cache | None,
        keep: Mask | None = None,
        positions: Ids | None = None,
        **options: Any,
    ) -> tuple[Array, Cache]:
        """Outputs for any number of new tokens. `keep` covers the cached tokens too."""
        hidden, cache = self.run("decoder", ids, keep, positions, cache=state, **options)
        return self.head(hidden), cache

    def generate(self, ids: Ids, count: int, keep: Mask | None = None) -> Ids:
        """Continue each row by `count` tokens: [B, count]. Rows may be padded on either side."""
        return greedy(self, ids, count, keep)

    def classify(self, hidden: Array, keep: Mask | None = None) -> Array:
        """[B, labels], from the last real token: the only one that has read the whole row."""
        return self.linear("task", hidden[np.arange(len(hidden)), last_real(keep)])
