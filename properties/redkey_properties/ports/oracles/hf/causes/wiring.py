"""Faults in embeddings, activations, the layout of weights, routing and the head."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers.activations import ACT2FN

from redkey_properties.ports.faults import FitRange
from redkey_properties.ports.oracles.hf.causes.cause import (
    Undo,
    after,
    around,
    cause,
    each_part,
    in_weights,
    replaced,
)
from redkey_properties.ports.oracles.hf.parts import (
    Part,
    is_activation,
    is_table,
    is_token_table,
    main_output,
    weight_of,
)

_FACTORS = FitRange([0.1, 0.7], np.geomspace(1 / 16, 16, 9).tolist())
_SIDES = {0.5: "large", -0.5: "small"}  # powers of the width, which no one factor fits in all sizes


def _is_whole_model(part: Part) -> bool:
    return not part.label


def _width(parts: Sequence[Part]) -> int:
    return int(next(filter(is_token_table, parts)).module.embedding_dim)


def _scaled(part: Part, factor: float) -> Undo:
    """A model's output is its logits and more, unless another fault has taken them out."""
    return after(part, lambda output: main_output(output) * factor)


@cause(
    "the token embeddings are {value:g} times what they should be{where}",
    fits=is_token_table,
    places=lambda _: {"": ""},
    fit_range=_FACTORS,
)
def embedding_scale(part: Part, factor: float, _: Sequence[Part]) -> Undo:
    return _scaled(part, factor)


@cause(
    lambda power: f"the token embeddings are sqrt(width) times too {_SIDES[power]}{{where}}",
    fits=is_token_table,
    places=lambda _: {"": ""},
    choices=lambda _: _SIDES,
)
def embedding_rule(part: Part, power: float, parts: Sequence[Part]) -> Undo:
    return _scaled(part, _width(parts) ** power)


@cause(
    "the logits are {value:g} times what they should be", fits=_is_whole_model, fit_range=_FACTORS
)
def logit_scale(part: Part, factor: float, _: Sequence[Part]) -> Undo:
    return _scaled(part, factor)


@cause(
    lambda power: f"the logits are sqrt(width) times too {_SIDES[power]}",
    fits=_is_whole_model,
    choices=lambda _: _SIDES,
)
def logit_rule(part: Part, power: float, parts: Sequence[Part]) -> Undo:
    return _scaled(part, _width(parts) ** power)


@cause(
    "the position offset is wrong{where}: positions are off by {value:+d}",
    fits=lambda part: is_table(part) and re.search("wpe|position", part.word),
    places=lambda _: {"": ""},
    choices=lambda _: (-2, -1, 1, 2),
)
def position_offset(part: Part, offset: int, _: Sequence[Part]) -> Undo:
    return in_weights(part, lambda table: table.roll(-offset, 0), "weight")


_ACTIVATIONS = {
    "gelu": "erf GELU",
    "gelu_pytorch_tanh": "tanh GELU",
    "quick_gelu": "sigmoid (quick) GELU",
    "relu": "ReLU",
    "relu2": "squared ReLU",
    "silu": "SiLU",
}


@cause(
    lambda name: f"the activation is {_ACTIVATIONS[name]}{{where}}",
    fits=is_activation,
    choices=lambda _: _ACTIVATIONS,
)
def activation(part: Part, name: str, _: Sequence[Part]) -> Undo:
    other = ACT2FN[name]
    return around(part, lambda _, x: other(x))


_GATES = [("gate_proj", "up_proj"), ("w1", "w3"), ("wi_0", "wi_1")]
_KEYS = [("k_proj", "v_proj"), ("key", "value"), ("k", "v")]


def _swapped(part: Part, pairs: list[tuple[str, str]]) -> dict[str, Any]:
    children = part.module._modules
    found = [pair for pair in pairs if all(map(children.get, pair))]
    return {one: children[other] for pair in found for one, other in (pair, pair[::-1])}


def _fused_gate(part: Part) -> bool:
    return part.word == "gate_up_proj" or weight_of(part, "gate_up_proj") is not None


@cause(
    "the gate and the up projection are swapped{where}",
    fits=lambda part: _swapped(part, _GATES) or _fused_gate(part),
)
def gate_swapped(part: Part, _: None, __: Sequence[Part]) -> Undo:
    if not _fused_gate(part):
        return replaced(part.module._modules, _swapped(part, _GATES))
    if part.word == "gate_up_proj":
        return after(part, lambda both: both.roll(both.shape[-1] // 2, -1))
    # Experts are [E, 2 * inner, width] or [E, width, 2 * inner], and their `down_proj` likewise.
    axis = 1 if part.module.gate_up_proj.shape[1] == 2 * part.module.down_proj.shape[2] else 2
    return in_weights(part, lambda both: both.roll(both.shape[axis] // 2, axis), "gate_up_proj")


@cause("keys and values are swapped{where}", fits=lambda part: _swapped(part, _KEYS))
def keys_swapped(part: Part, _: None, __: Sequence[Part]) -> Undo:
    return replaced(part.module._modules, _swapped(part, _KEYS))


_FUSIONS = {
    True: "the fused projection{where} is read as all queries, all keys and all values; it holds "
    "the three head by head",
    False: "the fused projection{where} is read head by head; it holds all queries, all keys and "
    "all values",
}


@cause(
    _FUSIONS.__getitem__,
    fits=lambda part: part.word in ("query_key_value", "qkv_proj", "c_attn", "Wqkv"),
    places=each_part,
    choices=lambda _: _FUSIONS,
)
def fused_layout(part: Part, in_thirds: bool, parts: Sequence[Part]) -> Undo:
    heads = parts[0].module.config.get_text_config().num_attention_heads
    read = (3, heads, -1) if in_thirds else (heads, 3, -1)
    return after(part, lambda fused: fused.unflatten(-1, read).transpose(-3, -2).flatten(-3))


def _is_square(part: Part) -> bool:
    shape: Sequence[int] = getattr(weight_of(part), "shape", ())
    return len(shape) == 2 and shape[0] == shape[1]


@cause("the weight is transposed{where}", fits=_is_square, places=each_part)
def transposed(part: Part, _: None, __: Sequence[Part]) -> Undo:
    return in_weights(part, lambda weight: weight.T, "weight")


def _biases(part: Part) -> list[str]:
    own = {**part.module._parameters, **part.module._buffers}
    floats = [name for name, tensor in own.items() if getattr(tensor, "is_floating_point", bool)()]
    return [name for name in floats if name.endswith(("bias", "sinks"))]


@cause(
    "`{value}` is left out{where}",
    fits=_biases,
    choices=lambda parts: (name for part in parts for name in _biases(part)),
)
def no_bias(part: Part, name: str, _: Sequence[Part]) -> Undo:
    nothing = -1e30 if name == "sinks" else 0.0  # a sink is a score
    return in_weights(part, lambda bias: torch.full_like(bias, nothing), name)


def _is_addend(part: Part) -> bool:
    is_shared_expert = re.fullmatch(r"shared_(experts?|mlp)", part.word)
    return bool(is_shared_expert) or (is_table(part) and not is_token_table(part))


@cause("nothing is added{where}", fits=_is_addend, places=each_part)
def not_added(part: Part, _: None, __: Sequence[Part]) -> Undo:
    return after(part, torch.zeros_like)


@cause(
    "later layers use the first layer's table{where}; each has its own",
    fits=lambda part: is_table(part) and part.layer,
    places=each_part,
)
def first_layers_table(part: Part, _: None, parts: Sequence[Part]) -> Undo:
    alike = (other for other in parts if (other.stack, other.label) == (part.stack, part.label))
    return in_weights(part, lambda _: next(alike).module.weight, "weight")


def _normalised(weights: Any) -> Any:
    return weights / weights.sum(-1, keepdim=True)


# The chosen experts' weights [tokens, k], from the router's logits and its choice.
_ROUTING: dict[str, Callable[[Any, Any], Any]] = {
    "a softmax over all experts, not renormalised": lambda x, top: x.softmax(-1).gather(-1, top),
    "a softmax over the chosen experts": lambda x, top: x.gather(-1, top).softmax(-1),
    "sigmoids, not renormalised": lambda x, top: x.gather(-1, top).sigmoid(),
    "renormalised sigmoids": lambda x, top: _normalised(x.gather(-1, top).sigmoid()),
    "all equal": lambda x, top: _normalised(torch.ones(top.shape)),
}


@cause(
    "the experts' weights{where} are {value}",
    fits=lambda part: part.kind.endswith(("Router", "Gate")),
    choices=lambda _: _ROUTING,
)
def routing(part: Part, rule: str, _: Sequence[Part]) -> Undo:
    def reweighted(routed: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        logits, _, chosen = routed
        # The scale is kept, or a port that lost it would be told that its rule is wrong.
        scale = getattr(part.module, "routed_scaling_factor", 1)
        return logits, _ROUTING[rule](logits, chosen) * scale, chosen

    return after(part, reweighted)
