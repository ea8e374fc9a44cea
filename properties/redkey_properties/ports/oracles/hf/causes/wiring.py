"""Faults in embeddings, activations, the layout of weights, routing and the head."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers.activations import ACT2FN

from redkey_properties.ports.causes import attention, positions, routing, wiring
from redkey_properties.ports.oracles.hf.causes.body import (
    Undo,
    after,
    around,
    body_of,
    each_site,
    in_weights,
    replaced,
)
from redkey_properties.ports.oracles.hf.sites import (
    Site,
    is_activation,
    is_table,
    is_token_table,
    main_output,
    weight_of,
)


def _is_whole_model(site: Site) -> bool:
    return not site.label


def _width(sites: Sequence[Site]) -> int:
    return int(next(filter(is_token_table, sites)).module.embedding_dim)


def _scaled(site: Site, factor: float) -> Undo:
    """A model's output is its logits and more, unless another fault has taken them out."""
    return after(site, lambda output: main_output(output) * factor)


@body_of(wiring.embedding_factor, fits=is_token_table, places=lambda _: {"": ""})
def embedding_factor(site: Site, factor: float, _: Sequence[Site]) -> Undo:
    return _scaled(site, factor)


@body_of(
    wiring.embedding_scale,
    fits=is_token_table,
    places=lambda _: {"": ""},
    values=lambda _: (True, False),
)
def embedding_scale(site: Site, on: bool, sites: Sequence[Site]) -> Undo:
    return _scaled(site, _width(sites) ** (0.5 if on else -0.5))


@body_of(wiring.output_factor, fits=_is_whole_model)
def output_factor(site: Site, factor: float, _: Sequence[Site]) -> Undo:
    return _scaled(site, factor)


@body_of(wiring.output_rescale, fits=_is_whole_model, values=lambda _: (0.5, -0.5))
def output_rescale(site: Site, power: float, sites: Sequence[Site]) -> Undo:
    return _scaled(site, _width(sites) ** power)


@body_of(
    positions.position_offset,
    fits=lambda site: is_table(site) and re.search("wpe|position", site.word),
    places=lambda _: {"": ""},
    values=lambda _: [(offset, "wrap") for offset in (-2, -1, 1, 2)],
)
def position_offset(site: Site, choice: tuple[int, str], _: Sequence[Site]) -> Undo:
    return in_weights(site, lambda table: table.roll(-choice[0], 0), "weight")


# The table's forms, by transformers' names.
_ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh", "gelu_sigmoid": "quick_gelu"}
_ACTIVATIONS |= {form: form for form in ("gelu", "relu", "relu2", "silu")}


@body_of(
    wiring.activation, fits=is_activation, values=lambda _: [("", form) for form in _ACTIVATIONS]
)
def activation(site: Site, forms: tuple[str, str], _: Sequence[Site]) -> Undo:
    other = ACT2FN[_ACTIVATIONS[forms[1]]]
    return around(site, lambda _, x: other(x))


_GATES = [("gate_proj", "up_proj"), ("w1", "w3"), ("wi_0", "wi_1")]
_KEYS = [("k_proj", "v_proj"), ("key", "value"), ("k", "v")]


def _swapped(site: Site, pairs: list[tuple[str, str]]) -> dict[str, Any]:
    children = site.module._modules
    found = [pair for pair in pairs if all(map(children.get, pair))]
    return {one: children[other] for pair in found for one, other in (pair, pair[::-1])}


def _fused_gate(site: Site) -> bool:
    return site.word == "gate_up_proj" or weight_of(site, "gate_up_proj") is not None


@body_of(wiring.gate_swapped, fits=lambda site: _swapped(site, _GATES) or _fused_gate(site))
def gate_swapped(site: Site, _: None, __: Sequence[Site]) -> Undo:
    if not _fused_gate(site):
        return replaced(site.module._modules, _swapped(site, _GATES))
    if site.word == "gate_up_proj":
        return after(site, lambda both: both.roll(both.shape[-1] // 2, -1))
    # Experts are [E, 2 * inner, width] or [E, width, 2 * inner], and their `down_proj` likewise.
    axis = 1 if site.module.gate_up_proj.shape[1] == 2 * site.module.down_proj.shape[2] else 2
    return in_weights(site, lambda both: both.roll(both.shape[axis] // 2, axis), "gate_up_proj")


@body_of(
    attention.role_order,
    fits=lambda site: _swapped(site, _KEYS),
    values=lambda _: [("query", "value", "key")],
)
def keys_swapped(site: Site, _: tuple[str, ...], __: Sequence[Site]) -> Undo:
    return replaced(site.module._modules, _swapped(site, _KEYS))


@body_of(
    attention.fused_layout,
    fits=lambda site: site.word in ("query_key_value", "qkv_proj", "c_attn", "Wqkv"),
    places=each_site,
    values=attention.fused_layout.values,
)
def fused_layout(site: Site, in_thirds: bool, sites: Sequence[Site]) -> Undo:
    heads = sites[0].module.config.get_text_config().num_attention_heads
    read = (3, heads, -1) if in_thirds else (heads, 3, -1)
    return after(site, lambda fused: fused.unflatten(-1, read).transpose(-3, -2).flatten(-3))


def _is_square(site: Site) -> bool:
    shape: Sequence[int] = getattr(weight_of(site), "shape", ())
    return len(shape) == 2 and shape[0] == shape[1]


@body_of(wiring.transposed, fits=_is_square, places=each_site)
def transposed(site: Site, _: None, __: Sequence[Site]) -> Undo:
    return in_weights(site, lambda weight: weight.T, "weight")


def _biases(site: Site) -> list[str]:
    own = {**site.module._parameters, **site.module._buffers}
    floats = [name for name, tensor in own.items() if getattr(tensor, "is_floating_point", bool)()]
    return [name for name in floats if name.endswith(("bias", "sinks"))]


@body_of(
    wiring.no_bias,
    fits=_biases,
    values=lambda sites: (name for site in sites for name in _biases(site)),
)
def no_bias(site: Site, name: str, _: Sequence[Site]) -> Undo:
    nothing = -1e30 if name == "sinks" else 0.0  # a sink is a score
    return in_weights(site, lambda bias: torch.full_like(bias, nothing), name)


def _is_addend(site: Site) -> bool:
    is_shared_expert = re.fullmatch(r"shared_(experts?|mlp)", site.word)
    return bool(is_shared_expert) or (is_table(site) and not is_token_table(site))


@body_of(wiring.not_added, fits=_is_addend, places=each_site)
def not_added(site: Site, _: None, __: Sequence[Site]) -> Undo:
    return after(site, torch.zeros_like)


@body_of(
    positions.first_layers_table, fits=lambda site: is_table(site) and site.layer, places=each_site
)
def first_layers_table(site: Site, _: None, sites: Sequence[Site]) -> Undo:
    alike = (other for other in sites if (other.stack, other.label) == (site.stack, site.label))
    return in_weights(site, lambda _: next(alike).module.weight, "weight")


def _normalised(weights: Any) -> Any:
    return weights / weights.sum(-1, keepdim=True)


# The chosen experts' weights [tokens, k], from the router's logits and its choice.
_ROUTING: dict[str, Callable[[Any, Any], Any]] = {
    "are a softmax over all experts{where}, not renormalised": (
        lambda x, top: x.softmax(-1).gather(-1, top)
    ),
    "are a softmax over the chosen experts{where}": lambda x, top: x.gather(-1, top).softmax(-1),
    "are sigmoids{where}, not renormalised": lambda x, top: x.gather(-1, top).sigmoid(),
    "are renormalised sigmoids{where}": lambda x, top: _normalised(x.gather(-1, top).sigmoid()),
    "are all equal{where}": lambda x, top: _normalised(torch.ones(top.shape)),
}


@body_of(
    routing.shares,
    fits=lambda site: site.kind.endswith(("Router", "Gate")),
    values=lambda _: _ROUTING,
)
def shares(site: Site, rule: str, _: Sequence[Site]) -> Undo:
    def reweighted(routed: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        logits, _, chosen = routed
        # The scale is kept, or a port that lost it would be told that its rule is wrong.
        scale = getattr(site.module, "routed_scaling_factor", 1)
        return logits, _ROUTING[rule](logits, chosen) * scale, chosen

    return after(site, reweighted)
