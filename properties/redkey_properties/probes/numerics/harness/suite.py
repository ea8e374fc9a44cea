"""The checkpoints for a port of one of the reference's families."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from redkey_impl import checkpoints
from redkey_impl.arrays import Weights
from redkey_impl.weights import designed_weights
from redkey_properties.probes.numerics.causes import norms, wiring
from redkey_properties.probes.numerics.faults import FaultSet
from redkey_properties.probes.numerics.harness import scales
from redkey_properties.probes.numerics.harness.checkpoint import (
    CheckpointSuite,
    DesignedCheckpoint,
    InputShape,
)
from redkey_properties.probes.numerics.oracles.oracle import Outline
from redkey_properties.probes.numerics.oracles.reference import ReferenceOracle
from redkey_spec.configs.config import Config
from redkey_spec.configs.presets import tiny
from redkey_spec.errors import UsageError
from redkey_spec.subjects.port import with_task

Changes = dict[str, Any]  # to the fields of a tiny configuration

_USUAL = InputShape()
_PAST_THE_BUCKETS = InputShape(140, 150)


@dataclass(frozen=True)
class ReferenceSuite(CheckpointSuite):
    family: str
    seed: int
    thorough: bool = False
    size: Config | None = None  # if the port takes only one
    folder: Path | None = None  # of the only checkpoint that the port takes
    task: str = "lm"

    def outline(self) -> Outline:
        return replace(self, folder=None).ordinary().outline

    def ordinary(self) -> DesignedCheckpoint:
        if (folder := self.folder) is None:
            return self.design("ordinary", "ordinary weights")
        model = checkpoints.load(folder)
        if model.config.family != tiny(self.family).family:
            raise UsageError(f"Port: {folder} holds a {model.config.family} model. Correct family.")
        own = "your own weights", ReferenceOracle(model.config, lambda: model.weights)
        return DesignedCheckpoint("own", *own, self.seed, _PAST_THE_BUCKETS, folder=folder)

    def values(self) -> list[DesignedCheckpoint]:
        ordinary = self.ordinary()
        if ordinary.folder:
            return [ordinary]
        faint = self.design("tiny", "tiny activations", InputShape(16, 16), scales.tiny_activations)
        if ordinary.outline.large:
            return [replace(ordinary, shape=_PAST_THE_BUCKETS), faint]
        longest = 1100 if self.thorough else 280
        long: Changes = {"layers": 1, "heads": 2, "width": 24, "max_length": longest + 20}
        deep: Changes = {"layers": 3, "heads": 3, "width": 48, "vocab_size": 67}
        sharp = self.design("sharp", "sharp attention", _USUAL, scales.sharp_attention, layers=1)
        return [
            self.design("shallow", "a shallow stack", InputShape(16, 21, bare=True), layers=1),
            ordinary,
            faint,
            self.design("huge", "huge activations", _USUAL, scales.huge_activations),
            self.design("fine", "full-precision weights", _USUAL, scales.every_bit, layers=1),
            self.design("deep", "faint embeddings", _USUAL, scales.faint_embeddings, **deep),
            replace(sharp, noise_factor=8),  # near-ties between scores magnify rounding, by luck
            self.design("long", "long rows", InputShape(longest, longest - 10, bare=True), **long),
        ]

    def options(self) -> list[DesignedCheckpoint]:
        base = tiny(self.family)
        changes: dict[str, tuple[str, Changes]] = {
            "epsilon": ("an epsilon of 0.001", {"epsilon": 1e-3})
        }
        if base.tied:
            changes["untied"] = "an untied head", {"tied": False, "scale_output": False}
        if len(base.stacks) == 2:
            changes["uneven"] = "a decoder deeper than its encoder", {"decoder_layers": 2}
        if base.family == "t5":
            changes["head-width"] = "a head width that is not width / heads", {"head_width": 12}
        if base.layout.positions == "relative_bias":
            changes["buckets"] = "16 buckets up to 48", {"buckets": 16, "max_distance": 48}
        if base.family == "t5" and not base.gated:
            gated = {"gated": True, "activation": "gelu_tanh", "tied": False, "scale_output": False}
            changes["gated"] = "T5 v1.1's gated GELU and untied head", gated
        if base.family == "bart":
            del changes["epsilon"]  # its config.json has no key for one
        if self.thorough:
            changes |= _rare_options(base)
        shallow: Changes = {"layers": 1}
        full = InputShape(base.max_length, base.max_length)
        ignored: dict[str, FaultSet] = {
            "epsilon": (norms.epsilon(base.epsilon),),
            "untied": (wiring.tied_head(),),
        }
        return [
            *(
                replace(
                    self.design(name, about, InputShape(40, 40), **(shallow | change)),
                    ignored=ignored.get(name, ()),
                )
                for name, (about, change) in changes.items()
            ),
            self.design("full", "a row at the longest length", full, **shallow),
        ]

    def design(
        self,
        name: str,
        about: str,
        shape: InputShape = _USUAL,
        scale: Callable[[Config, Weights], Weights] = lambda _, weights: weights,
        **changes: Any,
    ) -> DesignedCheckpoint:
        config = self.size or with_task(tiny(self.family, **changes), self.task)
        # A stream for each name, so that one more checkpoint changes none of the others.
        seed = int(np.random.default_rng([self.seed, *name.encode()]).integers(2**62))

        def weights() -> Weights:
            return scale(config, designed_weights(config, seed, embeddings=0.5))

        return DesignedCheckpoint(name, about, ReferenceOracle(config, weights), seed, shape)


def _rare_options(base: Config) -> dict[str, tuple[str, Changes]]:
    """What transformers allows, but no checkpoint of the family's authors uses."""
    other = "gelu" if base.activation == "relu" else "relu"
    options: dict[str, tuple[str, Changes]] = {
        "activation": (f"{other} as its activation", {"activation": other})
    }
    if base.family != "gpt1":
        options["inner-width"] = "a narrow feed-forward network", {"inner_width": 40}
    if base.family == "gpt2":
        options["by-layer"] = "scores scaled by layer", {"layers": 2, "scale_scores_by_layer": True}
    if base.family == "bart":
        options["scaled"] = "scaled embeddings", {"scale_embeddings": True}
    return options
