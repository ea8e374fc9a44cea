"""A checkpoint that a port is given, and the inputs that go with it."""

import json
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from redkey_impl import checkpoints
from redkey_impl.arrays import Array, Weights
from redkey_impl.models import AnyModel, build
from redkey_impl.ops import Ops
from redkey_spec.configs.config import Config
from redkey_spec.configs.counts import count

Arguments = dict[str, Array]  # by the names of `forward`'s arguments

LEAST_TOKENS = 160  # over fewer, one implementation's rounding says too little about another's
_REAL_SHARE = 0.75  # of a padded batch, whose rows run from full to half
LARGE = 5_000_000  # parameters; beyond it, each checkpoint and each pass costs real time


class InputShape(NamedTuple):
    length: int = 24
    source: int = 19
    bare: bool = False  # no padding, and no argument that `forward` can do without
    rows: int = 1  # at least


@dataclass(frozen=True, eq=False)
class DesignedCheckpoint:
    name: str
    about: str  # completes "the checkpoint with ..."
    config: Config
    weights: Callable[[], Weights]
    seed: int
    shape: InputShape
    noise_factor: float = 1  # above 1 if a few tokens make most of the noise
    folder: Path | None = None  # of the user's own checkpoint, which is never written
    least_noise: float = 2**-26  # a very small model may happen not to round at all

    @cached_property
    def model(self) -> AnyModel:
        return build(self.config, self.weights(), Ops())

    @property
    def large(self) -> bool:
        return count(self.config) > LARGE

    def inputs(self, named: Collection[str], special_ids: Collection[int] = ()) -> Arguments:
        """Rows for a `forward` that names these arguments, with padding only if it can be told."""
        config, rng = self.config, np.random.default_rng(self.seed)
        named = () if self.shape.bare else named
        ordinary = np.setdiff1d(
            range(config.vocab_size), [*special_ids, config.token(config.pad_id) or 0]
        )
        length, source = (min(size, config.max_length) for size in self.shape[:2])
        rows = max(math.ceil(LEAST_TOKENS / (_REAL_SHARE * length)), self.shape.rows)

        def tokens(name: str, keep_name: str, length: int) -> Arguments:
            ids = rng.choice(ordinary, (rows, length))
            if keep_name not in named:
                return {name: ids}
            keep = np.arange(length) < np.linspace(length, length / 2, rows)[:, None]
            return {name: np.where(keep, ids, config.token(config.pad_id) or 0), keep_name: keep}

        if len(config.stacks) == 2:
            inputs = tokens("source", "source_keep", source) | tokens("target", "keep", length)
            inputs["target"][:, 0] = config.token(config.start_id) or 0
            return inputs
        inputs = tokens("ids", "keep", length)
        if "segments" in named and config.segments > 1:
            second = np.arange(length) >= rng.integers(1, length // 2 + 1, (rows, 1))
            inputs["segments"] = second.astype(np.int64)
        return inputs

    def write(self, folder: Path) -> Path:
        path = checkpoints.save(self.model, folder) / "config.json"
        settings = _published_keys(self.config) | json.loads(path.read_text())
        path.write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")
        return folder

    def altered(
        self, name: str, about: str, change: Callable[[Weights], Weights]
    ) -> "DesignedCheckpoint":
        return replace(self, name=name, about=about, weights=lambda: change(self.weights()))


def _published_keys(config: Config) -> dict[str, Any]:
    """Keys that change no output, but that a port may read because published files have them."""
    dropouts = {
        "bert": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
        "roberta": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
        "t5": ("dropout_rate",),
        "bart": ("dropout", "attention_dropout", "activation_dropout"),
    }.get(config.family, ("embd_pdrop", "attn_pdrop", "resid_pdrop"))
    keys = dict.fromkeys(dropouts, 0.1) | {"is_encoder_decoder": len(config.stacks) == 2}
    return keys | ({"n_ctx": config.max_length} if config.family.startswith("gpt") else {})
