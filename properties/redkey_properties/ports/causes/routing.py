"""Faults in which experts a token goes to, and in the share of each."""

from collections.abc import Callable
from typing import Any

import numpy as np

from redkey_impl.arrays import Array, Mask
from redkey_impl.models import AnyModel
from redkey_impl.ops import Ops
from redkey_properties.ports.causes.altering import configured, in_places, key_of
from redkey_properties.ports.causes.table import At, Part, cause
from redkey_spec.configs.config import Config

_MOST_CHOSEN = 8  # as in any published model


def _is_routed(config: Config) -> bool:
    return bool(config.experts)


def _softmax(scores: Array) -> Array:
    return Ops().softmax("", scores)


# Each gives the shares [B, T, E] from the right rule, the router's scores and the chosen experts.
_SHARES: dict[str, Callable[[Any, Array, Mask], Array]] = {
    "are not renormalised{where}: the softmax is over all experts, and not the chosen alone": (
        lambda _, scores, chosen: _softmax(scores) * chosen
    ),
    "go through a softmax twice{where}: before the choice, and again after it": (
        lambda plain, scores, chosen: plain(_softmax(scores), chosen)
    ),
    "are the router's raw scores{where}, with no softmax": (
        lambda _, scores, chosen: scores * chosen
    ),
    "come from a sigmoid{where}, and not from a softmax": (
        lambda plain, scores, chosen: plain(-np.logaddexp(0, -scores), chosen)
    ),
    "are equal{where}, whatever the router's scores": (
        lambda plain, scores, chosen: plain(0 * scores, chosen)
    ),
    "are not applied{where}: the chosen experts' outputs are simply added": (
        lambda _, scores, chosen: chosen.astype(scores.dtype)
    ),
}
NOT_RENORMALISED = next(iter(_SHARES))


@cause(
    "routing.weights",
    lambda rule: f"the experts' weights {rule}",
    Part.ROUTING,
    values=lambda _: _SHARES,
    applies=_is_routed,
)
def shares(model: AnyModel, at: At, rule: str) -> AnyModel:
    return in_places(model, at, weigh_experts=_SHARES[rule])


@cause(
    "routing.lowest",
    "tokens go to the experts with the lowest scores{where}",
    Part.ROUTING,
    applies=_is_routed,
)
def lowest_chosen(model: AnyModel, at: At, _: None) -> AnyModel:
    return in_places(model, at, choose_experts=lambda plain, scores: plain(-scores))


def _other_numbers(config: Config) -> list[int]:
    fewer_than_all = range(1, min(config.experts, _MOST_CHOSEN + 1))
    return [number for number in fewer_than_all if number != config.chosen_experts]


@cause(
    "routing.number",
    "the number of experts chosen for a token is {value}",
    Part.ROUTING,
    asks="{config.chosen_experts}",
    values=_other_numbers,
    whole_model=True,
    option=key_of("chosen_experts"),
)
def number_chosen(model: AnyModel, at: At, number: int) -> AnyModel:
    return configured(model, chosen_experts=min(number, model.config.experts))


@cause(
    "routing.all",
    "every token goes to all the experts",
    Part.ROUTING,
    asks="{config.chosen_experts}",
    applies=_is_routed,
    whole_model=True,
    option=key_of("chosen_experts"),
)
def all_chosen(model: AnyModel, at: At, _: None) -> AnyModel:
    return configured(model, chosen_experts=model.config.experts)
