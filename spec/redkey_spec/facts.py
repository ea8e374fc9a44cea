"""The facts that a subject declares and a rule reads, and the documents' values for some."""

from typing import Protocol

UNSCORED = -100
RATE = 0.15
SPLIT = (0.8, 0.1, 0.1)  # the mask token, a random token, unchanged


class AttentionFacts(Protocol):
    @property
    def causal(self) -> bool: ...
    @property
    def window(self) -> int | None: ...
    @property
    def softcap(self) -> float | None: ...
    @property
    def align(self) -> str: ...


class SamplerFacts(Protocol):
    @property
    def greedy(self) -> bool: ...
    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int | None: ...
    @property
    def top_p(self) -> float | None: ...
    @property
    def min_p(self) -> float | None: ...
