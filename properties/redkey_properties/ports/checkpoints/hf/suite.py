"""The checkpoints for a port of any text architecture of transformers."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from redkey_properties.adapters.hf.shrink import LENGTH
from redkey_properties.ports.checkpoints.blocks import block_of
from redkey_properties.ports.checkpoints.checkpoint import (
    CheckpointSuite,
    DesignedCheckpoint,
    InputShape,
    whole_tiles,
)
from redkey_properties.ports.checkpoints.hf import family
from redkey_properties.ports.checkpoints.hf.options import (
    SHAPE,
    FoundOption,
    default_sizes,
    options_of,
    with_changes,
)
from redkey_properties.ports.checkpoints.scales import scaled
from redkey_properties.ports.oracles.hf.blueprint import Blueprint
from redkey_properties.ports.oracles.hf.causes.settings import as_if, in_words
from redkey_properties.ports.oracles.hf.oracle import TransformersOracle
from redkey_properties.ports.oracles.oracle import Oracle, Outline
from redkey_properties.subjects.port import Port
from redkey_spec.configs.edges import edges_in
from redkey_spec.errors import UsageError

_LEAST_BLOCK = 32  # the narrowest block of any quantised format
_WIDER = 128
_LONGEST = 2048  # a model may state millions, and the black-box claims try its longest row
# A longer window is tried only at a short setting, as its row takes many seconds in float64.
_FARTHEST_EDGE = {False: 1024, True: 8192}  # by whether the profile is thorough
_PAST_AN_EDGE = 267  # tokens, so that a second chunk ends too

# Weights by their usual names. One that is missed leaves a checkpoint less telling, and no worse.
_TABLES = r"(embed\w*|wte|wpe|shared)\.weight$"
_SCORES = (
    r"\.(q|k|q_proj|k_proj|q_b_proj|query|key|query_proj|key_proj|q_lin|k_lin)\.(weight|bias)$"
)
_WIDENING = (
    r"\.(gate_proj|gate_up_proj|c_fc|fc1|fc_in|w1|wi|wi_0|dense_h_to_4h|intermediate\.dense)\b"
)
_NARROWING = r"\.(down_proj|mlp\.c_proj|fc2|fc_out|w2|wo|dense_4h_to_h|\d\.output\.dense)\b"
_MERGING = r"\.(o|o_proj|out_proj|out_lin|attn\.c_proj|attention\.(output\.)?dense)\."
_TINY = {f"{_TABLES}|{_SCORES}|{_NARROWING}|{_MERGING}": 2**-7}
_HUGE = {_WIDENING: 2.0**3, _NARROWING: 2.0**3}
_SHARP = {_SCORES: 2.0**2}


def suite_of_port(port: Port, seed: int, thorough: bool) -> "TransformersSuite":
    """It raises if transformers can't be this port's oracle."""
    name, block = port.family, max(block_of(port.precision), _LEAST_BLOCK)
    folder = None if port.checkpoint is None else Path(port.checkpoint)
    if folder:
        with family.as_usage_error(f"{folder} does not run on text alone", "Check its files."):
            oracle = TransformersOracle.like(family.own_model(name, os.fspath(folder))).tried()
    elif isinstance(port.config, Mapping):
        with family.as_usage_error(f"config gives no {name} model of text", "Correct it."):
            oracle = _designed(family.given_blueprint(name, port.task, port.config), seed, _LONGEST)
    else:
        advice = "A port of it needs a small `config=`, or a `checkpoint=`."
        with family.as_usage_error(f"no tiny {name} model runs on text alone", advice):
            oracle = _designed(family.tiny_blueprint(name, port.task, block), seed, LENGTH)
    outline = oracle.outline
    port.require(
        len(outline.stacks) == 2 or not port.fixed_start, "fixed_start is an encoder-decoder's."
    )
    if outline.width == outline.head_width:
        raise UsageError(
            "Port: its head is as wide as the model, so logits look like hidden states. "
            "Change one of them."
        )
    free = folder is None and port.config is None
    return TransformersSuite(name, seed, oracle, port.task, block, thorough, free, folder)


def _designed(blueprint: Blueprint, seed: int, longest: int) -> TransformersOracle:
    return TransformersOracle(blueprint, blueprint.designed(seed), longest).tried()


@dataclass(frozen=True)
class TransformersSuite(CheckpointSuite):
    family: str
    seed: int
    oracle: TransformersOracle  # of the ordinary checkpoint
    task: str
    block: int
    thorough: bool
    free: bool  # whether the port takes any configuration
    folder: Path | None  # of the only checkpoint that it takes

    def outline(self) -> Outline:
        return self.oracle.outline

    def ordinary(self) -> DesignedCheckpoint:
        if self.folder:
            own = self._checkpoint("own", "your own weights", self.oracle, InputShape(140, 150))
            return replace(own, folder=self.folder)
        return self._checkpoint("ordinary", "ordinary weights", self.oracle, InputShape())

    def values(self) -> list[DesignedCheckpoint]:
        ordinary = self.ordinary()
        if self.folder:
            return [ordinary]
        tiny = self._scaled("tiny", "tiny activations", _TINY)
        if ordinary.outline.large:
            return [replace(ordinary, shape=InputShape(140, 150)), tiny]
        long = self._long()
        tiles = whole_tiles(long.outline.max_length)
        return [
            ordinary,
            tiny,
            self._scaled("huge", "huge activations", _HUGE),
            self._scaled("fine", "full-precision weights", {"": 0.9}),
            *self._deep(),
            # Near-ties between scores magnify rounding, by luck.
            replace(self._scaled("sharp", "sharp attention", _SHARP), noise_factor=8),
            long,
            self._checkpoint("tiles", f"rows of exactly {tiles.length} tokens", long.oracle, tiles),
        ]

    def options(self) -> list[DesignedCheckpoint]:
        found = options_of(self.oracle.blueprint, self.block)
        return [checkpoint for option in found for checkpoint in self._with_option(option)]

    def defaults(self) -> list[DesignedCheckpoint]:
        """The ordinary one has the default options. The other's epsilon shows in any precision."""
        oracle = self.oracle
        if self.free:
            with suppress(Exception):  # it ran in one way, and may not in another
                sizes = default_sizes(oracle.blueprint, self.block)
                oracle = with_changes(oracle.blueprint, sizes, oracle.weights, self.seed).tried()
        faint = oracle.with_weights(partial(scaled, factors=_TINY))
        shape = InputShape(LENGTH, LENGTH)
        return [
            self._checkpoint("defaults", "the default options", self.oracle, SHAPE),
            self._checkpoint("default-sizes", "the default sizes", faint, shape),
        ]

    def _with_option(self, option: FoundOption) -> Iterator[DesignedCheckpoint]:
        """Nothing if it makes another kind of model, as `is_decoder` does."""
        with suppress(Exception):  # it ran in one way, and may not in another
            oracle = with_changes(
                self.oracle.blueprint, option.changes, self.oracle.weights, self.seed
            )
            outline, first = oracle.outline, option.changes[0]
            if [*outline.stacks] != [*self.outline().stacks] or outline.width == outline.head_width:
                return
            several = first.path.endswith("rope_type") or first.value is None  # for one key
            name = f"{first.path}-{first.value}" if several else first.path
            about = in_words(option.changes[:1] if several else option.changes)
            yield replace(
                self._checkpoint(name, option.about or about, oracle, SHAPE),
                ignored=(as_if(option.undone),),
                may_refuse=option.rare,
            )

    def _deep(self) -> Iterator[DesignedCheckpoint]:
        """Its pattern of layers is there twice, so that a layer's kind is not its number."""
        if self.free:
            with suppress(Exception):  # not every pattern can be repeated
                block = max(self.block, _WIDER)
                blueprint = family.tiny_blueprint(self.family, self.task, block, repeats=2)
                oracle = _designed(blueprint, self.seed + 1, LENGTH)
                yield self._checkpoint(
                    "deep", "more layers and other widths", oracle, InputShape(17, 21)
                )

    def _long(self) -> DesignedCheckpoint:
        """Its windows and chunks have their real lengths, and a row is well past them."""
        oracle, length = self.oracle, 1100 if self.thorough else 280
        if self.free:
            with suppress(Exception):  # it ran in one way, and may not in another
                blueprint = family.tiny_blueprint(
                    self.family, self.task, self.block, real_lengths=True
                )
                edges = edges_in(blueprint.config().to_dict())
                crossed = (edge for edge in edges if edge <= _FARTHEST_EDGE[self.thorough])
                longest = max([length, *(edge + _PAST_AN_EDGE for edge in crossed)])
                oracle, length = _designed(blueprint, self.seed, longest), longest
        return self._checkpoint("long", "long rows", oracle, InputShape(length, length, bare=True))

    def _scaled(self, name: str, about: str, factors: dict[str, float]) -> DesignedCheckpoint:
        oracle = self.oracle.with_weights(partial(scaled, factors=factors))
        return self._checkpoint(name, about, oracle, InputShape())

    def _checkpoint(
        self, name: str, about: str, oracle: Oracle, shape: InputShape
    ) -> DesignedCheckpoint:
        return DesignedCheckpoint(name, about, oracle, self.seed_for(name), shape)
