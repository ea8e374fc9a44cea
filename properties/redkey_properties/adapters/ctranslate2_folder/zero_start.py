"""Marian's decoder, which starts from a vector of zeros and not from a token."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from redkey_properties.subjects.base import Function
from redkey_properties.subjects.models import EncoderDecoder
from redkey_spec.inputs import Floats, Ids, Mask


@dataclass(frozen=True, eq=False, kw_only=True)
class ZeroStart(EncoderDecoder):
    """transformers starts it from one more token, a last `<pad>`, which CTranslate2 does without.

    Held against an original that has this token, it takes it as its start, and never writes it.
    """

    def __post_init__(self) -> None:
        pad = self.vocab_size
        if isinstance(self.against, EncoderDecoder) and self.against.vocab_size - 1 == pad:
            facts: dict[str, Any] = {"vocab_size": pad + 1, "pad_id": pad, "start_id": pad}
            facts["forward"] = _with_pad(self.forward, pad)
            for keyword, value in facts.items():
                object.__setattr__(self, keyword, value)
        super().__post_init__()


def _with_pad(forward: Function, pad: int) -> Function:
    def wider(source: Ids, target: Ids, source_keep: Mask | None = None) -> Floats:
        # The pad comes only where no token is read, so any other can stand in for it.
        logits = forward(source % pad, target % pad, source_keep)  # [B,T,V]
        return np.pad(logits, [(0, 0), (0, 0), (0, 1)], constant_values=-np.inf)

    return wider
