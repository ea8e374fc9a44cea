"""The checkpoints for a port of one of the reference's families."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from redkey_impl import checkpoints
from redkey_impl.arrays import Weights
from redkey_impl.weights import designed_weights
from redkey_properties.ports.checkpoints import scales
from redkey_properties.ports.checkpoints.blocks import SMALL_BLOCK, block_of, in_blocks
from redkey_properties.ports.checkpoints.checkpoint import (
    CheckpointSuite,
    DesignedCheckpoint,
    InputShape,
    whole_tiles,
)
from redkey_properties.ports.checkpoints.reference_options import Changes, options_of
from redkey_properties.ports.oracles.forms import DEFAULTS, NULLS, Form, Gone
from redkey_properties.ports.oracles.oracle import Outline
from redkey_properties.ports.oracles.reference import ReferenceOracle
from redkey_properties.reference.rounding import has_few_bits
from redkey_properties.subjects.port import with_task
from redkey_spec.configs.config import Config
from redkey_spec.configs.dialects import DIALECTS
from redkey_spec.configs.presets import GEMMA2, MISTRAL, tiny
from redkey_spec.configs.window_json import QWENS
from redkey_spec.errors import UsageError

_USUAL = InputShape()
_PAST_THE_BUCKETS = InputShape(140, 150)
# A tiny model has these options moved. Here each is as published, and is moved in a checkpoint of
# its own, so that a port that ignores several is told of each.
_PUBLISHED: dict[str, Changes] = {
    "mistral": {"window": 0},
    "gemma2": {
        name: getattr(GEMMA2, name) for name in ("window", "score_width", "score_cap", "logit_cap")
    },
}
# The options in which a tiny model may differ from transformers' defaults.
_DEFAULTED = ("epsilon", "segments", "rotary_base", "window", "score_width", "experts")


@dataclass(frozen=True)
class ReferenceSuite(CheckpointSuite):
    family: str
    seed: int
    thorough: bool = False
    size: Config | None = None  # if the port takes only one
    folder: Path | None = None  # of the only checkpoint that the port takes
    task: str = "lm"
    precision: str | None = None  # if the port declares one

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
        about, scale = "faint embeddings", scales.faint_embeddings
        config = ordinary.oracle.config
        if config.layout.positions == "rotary":  # the groups' size is not their number
            deep |= {"heads": 6, "key_heads": 2, "width": 96, "inner_width": 64}
            long |= {"width": 32, "head_width": 32 if config.head_width else 0}
        if config.experts:  # its routers read the embeddings
            about, scale = "a deep stack", scales.unchanged
        sharp = self.design("sharp", "sharp attention", _USUAL, scales.sharp_attention, layers=1)
        tiles = whole_tiles(self.size.max_length if self.size else longest)
        return [
            self.design("shallow", "a shallow stack", InputShape(16, 21, bare=True), layers=1),
            ordinary,
            faint,
            self.design("huge", "huge activations", _USUAL, scales.huge_activations),
            self.design("fine", "full-precision weights", _USUAL, scales.every_bit, layers=1),
            self.design("deep", about, _USUAL, scale, **deep),
            replace(sharp, noise_factor=8),  # near-ties between scores magnify rounding, by luck
            self.design("long", "long rows", InputShape(longest, longest - 10, bare=True), **long),
            self.design("tiles", f"rows of exactly {tiles.length} tokens", tiles, **long),
            *self._for_few_bits(),
        ]

    def _for_few_bits(self) -> list[DesignedCheckpoint]:
        """Their rounding is as large as a gross fault in a sub-layer of ordinary weight."""
        if not has_few_bits(self.precision):
            return []
        attention, dense = scales.dominant_attention, scales.dominant_feed_forward
        # Short rows bring out the mask's edge, and many heads a scale taken from the whole width.
        short = InputShape(12, 12)
        return [
            self.design("attention", "dominant attention", short, attention, layers=1, heads=16),
            self.design("feed-forward", "a dominant feed-forward network", _USUAL, dense, layers=1),
        ]

    def options(self) -> list[DesignedCheckpoint]:
        base, shape = self._config(), InputShape(40, 40)
        shallow: Changes = {"layers": 1}
        moved = [
            replace(
                self.design(each.name, each.about, shape, each.scale, **shallow | each.changes),
                ignored=(each.ignored,) if each.ignored else (),
                may_refuse=each.may_refuse,
            )
            for each in options_of(base, self.thorough)
        ]
        full = InputShape(base.max_length, base.max_length)
        return [*moved, self.design("full", "a row at the longest length", full, **shallow)]

    def defaults(self) -> list[DesignedCheckpoint]:
        if self.size:
            return [self.ordinary()]
        usual, shape = DIALECTS[tiny(self.family).family].defaults, _PAST_THE_BUCKETS
        options: Changes = {name: getattr(usual, name) for name in _DEFAULTED}
        options |= {"layers": 1, "key_heads": 0, "vocab_size": 67}
        if self.family in QWENS:  # theirs is switched off, which only a short one shows
            options |= {"window": 7, "window_pattern": (False,)}
        heads = options | {name: getattr(usual, name) for name in ("heads", "head_width")}
        heads |= {
            "width": 32 if usual.head_width else 8 * usual.heads,
            "key_heads": usual.key_heads,
        }
        if usual.layout.positions == "rotary":
            heads |= {"inner_width": 64}
        if self.family == "gemma2":  # likewise, which layers have it
            heads |= {"window": 7}
        about = "the default heads"
        return [
            self.design("defaults", "the default options", shape, **options),
            self.design("default-heads", about, shape, scales.small_activations, **heads),
            *self._past_the_usual_window(usual),
        ]

    def _past_the_usual_window(self, usual: Config) -> Iterator[DesignedCheckpoint]:
        """Only such a row tells a window of 4,096 from none."""
        length = MISTRAL.window + 64
        about, shape = f"a row of {length:,} tokens", InputShape(length, length, bare=True)
        narrow: Changes = {"layers": 1, "heads": 1, "head_width": 32, "max_length": length}
        if self.family in ("mistral", "mixtral", "gemma2"):
            far = self.design("far", about, shape, window=usual.window, **narrow)
            yield replace(far, form=Form(DEFAULTS, {"sliding_window": Gone.LEFT_OUT}))
        if self.family == "mistral":
            null = self.design("far-null", f"`sliding_window` null and {about}", shape, **narrow)
            yield replace(null, form=Form(NULLS, {}))

    def design(
        self,
        name: str,
        about: str,
        shape: InputShape = _USUAL,
        scale: scales.Scale = scales.unchanged,
        **changes: Any,
    ) -> DesignedCheckpoint:
        config = self.size or self._config(**changes)
        seed = self.seed_for(name)

        def weights() -> Weights:
            # Where the family always scales its embeddings, they would outweigh all the rest.
            gain = config.width**0.5 if tiny(self.family).scale_embeddings else 1
            drawn = designed_weights(config, seed, embeddings=0.5 / gain)
            return scale(config, scales.without_near_ties(config, drawn))

        return DesignedCheckpoint(name, about, ReferenceOracle(config, weights), seed, shape)

    def _config(self, **changes: Any) -> Config:
        config = tiny(self.family, **_PUBLISHED.get(self.family, {}) | changes)
        if self.family == "gemma2":  # llama.cpp aborts unless it has a layer of each kind
            config = replace(config, layers=max(config.layers, 2))
        # Today's decoders are seldom run but in a block format, whatever their port declares.
        least = SMALL_BLOCK if config.layout.positions == "rotary" else 1
        return with_task(in_blocks(config, max(block_of(self.precision), least)), self.task)
