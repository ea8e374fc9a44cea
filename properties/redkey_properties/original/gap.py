"""How far an output is from the original's, with and without the offset that its entries share."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from redkey_properties.models.harness.model_runner import row_rms
from redkey_spec.inputs import Floats, Mask


@dataclass(frozen=True)
class Gap:
    """A softmax ignores an offset, and a large one would make any fault look small beside it."""

    choices: Mask  # [D], the entries that count
    size: float  # the RMS of the original's typical output
    signal: float  # and that without its offset
    slack: float = 0  # the share of the offset by which rounding may move an entry

    @classmethod
    def like(cls, outputs: Floats, choices: Mask) -> Self:
        """`outputs` [..., D] are some of the original's."""
        size, signal = np.median(row_rms(outputs)), np.median(outputs[..., choices].std(axis=-1))
        return cls(choices, float(size) or 1.0, float(signal))

    def __call__(self, originals: Floats, outputs: Floats) -> Floats:
        """[..., D] -> [...]"""
        differences, sizes = outputs - originals, row_rms(originals)
        whole = row_rms(differences) / np.maximum(sizes, self.size)
        if not 0 < self.signal < self.size / 2:  # a small offset hides nothing
            return np.asarray(whole)
        centred, signals = (row_rms(self.centred(each)) for each in (differences, originals))
        beyond = centred - self.slack * sizes
        return np.asarray(np.maximum(whole, beyond / np.maximum(signals, self.signal)))

    def centred(self, outputs: Floats) -> Floats:
        chosen = outputs if self.choices.all() else outputs[..., self.choices]
        return np.asarray(chosen - chosen.mean(axis=-1, keepdims=True))
