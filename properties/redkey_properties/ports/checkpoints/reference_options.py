"""The options of the reference's families, each with what it would be to ignore it."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from redkey_properties.ports.causes import (
    attention,
    caps,
    norms,
    positions,
    rotary,
    routing,
    windows,
    wiring,
)
from redkey_properties.ports.causes.table import Fault
from redkey_properties.ports.checkpoints import scales
from redkey_spec.configs.config import Config, RotaryScaling
from redkey_spec.configs.dialects import DIALECTS
from redkey_spec.configs.window_json import QWENS

Changes = dict[str, Any]  # to the fields of a tiny configuration

# Heads of 32 features have several pairs in each band of a scaling.
_WIDE_HEADS: Changes = {"width": 64, "heads": 2, "inner_width": 64}
# For each, the longest length. No number of Llama 3's is its published one, which ports build in.
_SCALINGS = {
    RotaryScaling("linear", 4.0): 64,
    RotaryScaling("llama3", 4.0, 32, slow_turns=0.5, fast_turns=3.0): 128,
    RotaryScaling("yarn", 4.0, 512, magnitude=1 + 0.1 * math.log(4)): 2048,
}
# Options that a port may refuse, but for these families, whose published checkpoints have them.
_COMMON_IN = {
    "tied": ("llama", "qwen2", "qwen3"),  # Llama 3.2, and each Qwen's smaller sizes
    "head-width": ("mistral", "qwen3", "gemma2"),  # Mistral NeMo and Small
    "window": ("mistral", "gemma2"),  # Mistral 7B
    "window-off": ("qwen2",),  # Qwen2 and 2.5 state a window and leave it switched off
}


class Option(NamedTuple):
    name: str
    about: str
    changes: Changes
    ignored: Fault | None = None  # None if the tensors' shapes forbid ignoring it
    may_refuse: bool = False
    scale: scales.Scale = scales.unchanged


def options_of(base: Config, thorough: bool) -> Iterator[Option]:
    """`base` has the family's usual options."""
    if base.family != "bart":  # its config.json has no key for one
        ignored = norms.epsilon(base.epsilon)
        about, scale = "an epsilon of 0.001", scales.small_activations
        yield Option("epsilon", about, {"epsilon": 1e-3}, ignored, scale=scale)
    if base.has_lm_head:
        yield from _of_the_head(base)
    if len(base.stacks) == 2:
        yield from _of_encoder_decoders(base)
    if base.layout.positions == "rotary":
        yield from _of_rotation(base)
        yield from _of_matrices(base)
        yield from _of_windows(base)
        yield from _of_caps_and_experts(base)
    if thorough:
        yield from _rare(base)


def _of_the_head(base: Config) -> Iterator[Option]:
    is_rotary = base.layout.positions == "rotary"
    if base.tied:
        untied = {"tied": False, "scale_output": False}
        yield Option("untied", "an untied head", untied, wiring.tied_head(), may_refuse=is_rotary)
    elif is_rotary:  # a loader that misses the flag leaves the head empty
        rare = base.family not in _COMMON_IN["tied"]
        yield Option("tied", "a tied head", {"tied": True}, wiring.output_factor(0), rare)


def _of_encoder_decoders(base: Config) -> Iterator[Option]:
    about = "a decoder deeper than its encoder"
    yield Option("uneven", about, {"decoder_layers": 2}, wiring.even_stacks())
    if base.family != "t5":
        return
    yield Option("head-width", "a head width that is not width / heads", {"head_width": 12})
    buckets, ignored = {"buckets": 16, "max_distance": 48}, positions.bucket_reach(128)
    yield Option("buckets", "16 buckets up to 48", buckets, ignored)
    if not base.gated:
        gated = {"gated": True, "activation": "gelu_tanh", "tied": False, "scale_output": False}
        yield Option("gated", "T5 v1.1's gated GELU and untied head", gated)


def _of_rotation(base: Config) -> Iterator[Option]:
    moved = _WIDE_HEADS | {"rotary_base": 100.0}
    yield Option("rotary-base", "a rotary base of 100", moved, rotary.base(base.rotary_base))
    for scaling, length in _SCALINGS.items():
        kind, moved = scaling.kind, _WIDE_HEADS | {"rotary_scaling": scaling, "max_length": length}
        yield Option(kind, f"{kind} rotary scaling", moved, rotary.no_scaling(kind), True)


def _of_matrices(base: Config) -> Iterator[Option]:
    yield Option("one-key-head", "one head of keys for all queries", {"key_heads": 1})
    yield Option("ungrouped", "a head of keys for each of queries", {"key_heads": 0})
    about = "a head width that is not width / heads"
    rare = base.family not in _COMMON_IN["head-width"]
    yield Option("head-width", about, {"head_width": 24}, may_refuse=rare)
    keys = DIALECTS[base.family].keys
    for name, field, part, place in (
        ("attention-biases", "attention_biases", "attention|cross", "attention"),
        ("feed-forward-biases", "feed_forward_biases", "feed_forward", "the feed-forward network"),
    ):
        if field in keys:
            about, ignored = f"biases in {place}", wiring.biases_ignored(keys[field], part)
            yield Option(name, about, {field: True}, ignored, True, scales.large_biases)


def _of_windows(base: Config) -> Iterator[Option]:
    if "window" not in DIALECTS[base.family].keys:
        return
    moved: Changes = {"window": 7, "layers": 2}
    rare = base.family not in _COMMON_IN["window"]
    yield Option("window", "a window of 7 tokens", moved, windows.no_window(), rare)
    if base.family in QWENS:
        about, off = "a `sliding_window` that is switched off", moved | {"window_pattern": (False,)}
        rare = base.family not in _COMMON_IN["window-off"]
        yield Option("window-off", about, off, windows.switch_ignored(), rare)
    if base.family not in ("mistral", "mixtral"):  # theirs is in every layer
        about, ignored = "a window in the second layer only", windows.pattern(base.window_pattern)
        moved = moved | {"window_pattern": (False, True)}
        yield Option("window-pattern", about, moved, ignored, may_refuse=True)


def _of_caps_and_experts(base: Config) -> Iterator[Option]:
    if base.score_cap:
        moved = {"score_cap": 1.0}
        yield Option("score-cap", "scores capped at 1", moved, caps.score_cap(base.score_cap))
        moved = {"logit_cap": 0.5}
        yield Option("logit-cap", "logits capped at 0.5", moved, caps.logit_cap(base.logit_cap))
        for field, cause in caps.FOR_NULL.items():
            about, name = f"`{DIALECTS[base.family].keys[field]}` null", field.replace("_", "-")
            yield Option(f"no-{name}", about, {field: 0.0}, cause(getattr(base, field)), True)
        ignored = attention.scale_rule((attention.ASKED_SCALAR, "1/sqrt(head width)"))
        about, moved = "a query_pre_attn_scalar that is not the head width", {"score_width": 160}
        yield Option("score-scale", about, moved, ignored)
    if base.experts:
        yield Option("experts", "6 experts", {"experts": 6})
        ignored = routing.number_chosen(base.chosen_experts)
        about, moved = "3 experts for each token", {"chosen_experts": 3}
        yield Option("chosen-experts", about, moved, ignored, scale=scales.even_shares)


def _rare(base: Config) -> Iterator[Option]:
    """What transformers allows, but no checkpoint of the family's authors uses."""
    other = "gelu" if base.activation == "relu" else "relu"
    about, ignored = f"{other} as its activation", wiring.activation((other, base.activation))
    is_rotary = base.layout.positions == "rotary"
    yield Option("activation", about, {"activation": other}, ignored, may_refuse=is_rotary)
    if base.family != "gpt1":
        yield Option("inner-width", "a narrow feed-forward network", {"inner_width": 40})
    if base.family == "gpt2":
        moved = {"layers": 2, "scale_scores_by_layer": True}
        yield Option("by-layer", "scores scaled by layer", moved, attention.scale_by_layer(False))
    if base.family == "bart":
        moved = {"scale_embeddings": True}
        yield Option("scaled", "scaled embeddings", moved, wiring.embedding_scale(False))
