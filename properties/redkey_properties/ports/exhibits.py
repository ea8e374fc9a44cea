"""The checkpoints that a port is shown. Each brings out faults that the others would hide."""

import json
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
from redkey_impl.weights import designed_weights
from redkey_properties.ports import scales
from redkey_spec.configs import Config, tiny
from redkey_spec.errors import UsageError
from redkey_spec.parameters import count
from redkey_spec.port_subject import Port

Inputs = dict[str, Array]  # by the names of `forward`'s arguments

LEAST_TOKENS = 160  # over fewer, one implementation's rounding says too little about another's
LARGE = 5_000_000  # parameters; beyond it, each checkpoint and each pass costs real time
LARGEST = 1_000_000_000


class Shape(NamedTuple):
    length: int = 24
    source: int = 19
    bare: bool = False  # no padding, and no argument that `forward` can do without


@dataclass(frozen=True, eq=False)
class Exhibit:
    name: str
    about: str  # completes "the checkpoint with ..."
    config: Config
    weights: Callable[[], Weights]
    seed: int
    shape: Shape = Shape()  # noqa: RUF009 (a tuple)
    folder: Path | None = None  # of the user's own checkpoint, which is never written

    @cached_property
    def model(self) -> AnyModel:
        return build(self.config, self.weights(), Ops())

    @property
    def large(self) -> bool:
        return count(self.config) > LARGE

    def inputs(self, named: Collection[str], special_ids: Collection[int] = ()) -> Inputs:
        """Rows for a `forward` that names these arguments, with padding only if it can be told."""
        config, rng = self.config, np.random.default_rng(self.seed)
        named = () if self.shape.bare else named
        ordinary = np.setdiff1d(range(config.vocab_size), [*special_ids, config.pad_id or 0])
        length, source = (min(size, config.max_length) for size in self.shape[:2])
        rows = -(-LEAST_TOKENS * 4 // (3 * length))  # a quarter may be padding

        def tokens(name: str, keep_name: str, length: int) -> Inputs:
            ids = rng.choice(ordinary, (rows, length))
            if keep_name not in named:
                return {name: ids}
            keep = np.arange(length) < np.linspace(length, length / 2, rows)[:, None]
            return {name: np.where(keep, ids, config.pad_id or 0), keep_name: keep}

        if len(config.stacks) == 2:
            inputs = tokens("source", "source_keep", source) | tokens("target", "keep", length)
            inputs["target"][:, 0] = config.start_id or 0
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

    def altered(self, name: str, about: str, change: Callable[[Weights], Weights]) -> "Exhibit":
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


class Designs:
    """The exhibits for one port: of any size, of its one size, or its one checkpoint."""

    def __init__(self, port: Port, seed: int, thorough: bool = False) -> None:
        self.port, self.seed, self.thorough = port, seed, thorough
        self.free = port.config is None and port.checkpoint is None

    def ordinary(self) -> Exhibit:
        """The model on which the black-box claims are tried."""
        if self.port.checkpoint is None:
            return self._design("ordinary", "ordinary weights")
        folder = Path(self.port.checkpoint)
        model = checkpoints.load(folder)
        if model.config.family != tiny(self.port.family).family:
            raise self.port.refusal(f"{folder} holds a {model.config.family}. Correct family.")
        own = "your own weights", model.config, lambda: model.weights
        return Exhibit("own", *own, self.seed, Shape(140, 150), folder)

    def values(self) -> list[Exhibit]:
        """The family's published options, at several sizes and scales. The simplest is first."""
        ordinary = self.ordinary()
        if ordinary.folder:
            return [ordinary]
        faint = self._design("tiny", "tiny activations", Shape(16, 16), scales.tiny_activations)
        if ordinary.large:
            return [replace(ordinary, shape=Shape(140, 150)), faint]
        longest = 1100 if self.thorough else 280
        long = {"layers": 1, "heads": 2, "width": 24, "max_length": longest + 20}
        deep = {"layers": 3, "heads": 3, "width": 48, "vocab_size": 67}
        return [
            self._design("shallow", "a shallow stack", Shape(16, 21, bare=True), layers=1),
            ordinary,
            faint,
            self._design("huge", "huge activations", Shape(), scales.huge_activations),
            self._design("deep", "faint embeddings", Shape(), scales.faint_embeddings, **deep),
            self._design("sharp", "sharp attention", Shape(), scales.sharp_attention, layers=1),
            self._design("long", "long rows", Shape(longest, longest - 10, bare=True), **long),
        ]

    def options(self) -> list[Exhibit]:
        """One departure each from the family's first published configuration."""
        if not self.free:
            return []
        base = tiny(self.port.family)
        changes: dict[str, tuple[str, dict[str, Any]]] = {
            "epsilon": ("an epsilon of 0.001", {"epsilon": 1e-3})
        }
        if base.tied:
            changes["untied"] = "an untied head", {"tied": False, "scale_output": False}
        if len(base.stacks) == 2:
            changes["uneven"] = "a decoder deeper than its encoder", {"decoder_layers": 2}
        if base.family == "t5":
            changes["head-width"] = "a head width that is not width / heads", {"head_width": 12}
            changes["buckets"] = "16 buckets up to 48", {"buckets": 16, "max_distance": 48}
        if base.family == "t5" and not base.gated:
            gated = {"gated": True, "activation": "gelu_tanh", "tied": False, "scale_output": False}
            changes["gated"] = "T5 v1.1's gated GELU and untied head", gated
        if base.family == "bart":
            del changes["epsilon"]  # its config.json has no key for one
        if self.thorough:
            changes |= _rare_options(base)
        full = Shape(base.max_length, base.max_length)
        return [
            *(
                self._design(name, about, Shape(40, 40), **{"layers": 1} | change)
                for name, (about, change) in changes.items()
            ),
            self._design("full", "a row at the longest length", full, layers=1),
        ]

    def extreme(self) -> Exhibit:
        return self._design("extreme", "extreme scores", Shape(), scales.extreme_scores, layers=1)

    def _design(
        self,
        name: str,
        about: str,
        shape: Shape = Shape(),  # noqa: B008 (a tuple)
        scale: Callable[[Config, Weights], Weights] = lambda _, weights: weights,
        **changes: Any,
    ) -> Exhibit:
        config = self._config(**changes)
        seed = int(np.random.default_rng([self.seed, *name.encode()]).integers(2**62))

        def weights() -> Weights:
            return scale(config, designed_weights(config, seed, embeddings=0.5))

        return Exhibit(name, about, config, weights, seed, shape)

    def _config(self, **changes: Any) -> Config:
        config = tiny(self.port.family, **changes)
        size = self.port.size
        if size is None:
            return config
        if count(size) > LARGEST:
            raise UsageError(
                f"config has {count(size):,} parameters; the limit is {LARGEST:,}. "
                "Build the port at a smaller size, and name that."
            )
        # A preset is a body alone, and the port may want its head.
        named = isinstance(self.port.config, str)
        return replace(size, task=config.task, pooler=config.pooler) if named else size


def _rare_options(base: Config) -> dict[str, tuple[str, dict[str, Any]]]:
    """What transformers allows, but no checkpoint of the family's authors uses."""
    other = "gelu" if base.activation == "relu" else "relu"
    options: dict[str, tuple[str, dict[str, Any]]] = {
        "activation": (f"{other} as its activation", {"activation": other})
    }
    if base.family != "gpt1":
        options["inner-width"] = "a narrow feed-forward network", {"inner_width": 40}
    if base.family == "gpt2":
        options["by-layer"] = "scores scaled by layer", {"layers": 2, "scale_scores_by_layer": True}
    if base.family == "bart":
        options["scaled"] = "scaled embeddings", {"scale_embeddings": True}
    return options
