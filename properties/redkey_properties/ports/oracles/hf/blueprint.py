"""A class of transformers with its settings, from which models are built."""

import json
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any, NamedTuple, Self

import torch
from transformers.initialization import no_init_weights

from redkey_properties.adapters.hf.quiet import quietly
from redkey_properties.adapters.hf.shrink import Settings, stated
from redkey_properties.adapters.hf.tiny import design

Tensors = Mapping[str, Any]  # by their names in a state dict
Shapes = dict[str, tuple[int, ...]]

ABSENT = ...  # as a value: the key is left out, and the class derives it


@dataclass(frozen=True)
class SameAs:
    """The value of the key beside a setting's own. Where there is none, nothing changes."""

    key: str


@dataclass(frozen=True)
class Resized:
    """A whole number that follows from the setting's own, which differs between checkpoints."""

    times: float = 1
    plus: int = 0


class Setting(NamedTuple):
    path: str  # a key of config.json, with dots if it is nested
    value: Any  # hashable, so a list is a tuple


@dataclass(frozen=True, eq=False)
class Blueprint:
    model_class: Any
    config_class: Any
    settings: Settings  # without what the class derives, so that a change has its consequences

    @classmethod
    def of(cls, model: Any) -> Self:
        with quietly():
            return cls(type(model), type(model.config), _underived(model.config))

    @cached_property
    def text(self) -> str:
        """What a port reads. Models are built from it, as a class may write other than it got."""
        with quietly():
            return json.dumps(self.config_class(**deepcopy(self.settings)).to_dict())

    def config(self) -> Any:
        """A new one, since some models change theirs."""
        with quietly():
            return self.config_class(**json.loads(self.text))

    @cached_property
    def survives_saving(self) -> bool:
        """Whether its configuration reads back as it was written."""
        return bool(json.loads(json.dumps(self.config().to_dict())) == json.loads(self.text))

    def changed(self, changes: Iterable[Setting]) -> Self:
        settings = deepcopy(self.settings)
        for path, value in changes:
            *outer, key = path.split(".")
            owner, current = settings, json.loads(self.text)
            for name in outer:
                owner, current = owner[name], current[name]
            if value is ABSENT:
                owner.pop(key, None)
            elif isinstance(value, SameAs):
                owner |= {key: owner[value.key]} if value.key in owner else {}
            elif isinstance(value, Resized):
                owner[key] = current[key] and int(current[key] * value.times) + value.plus
            elif isinstance(value, tuple):  # a pattern of layers repeats in a deeper model
                length = max(len(value), len(current.get(key) or ()))
                owner[key] = list(islice(cycle(value), length))
            else:
                owner[key] = value
        return replace(self, settings=settings)

    def empty(self) -> Any:
        """Its weights are never written, and so take no memory."""
        with no_init_weights(), torch.random.fork_rng(devices=[]):
            return self._built()

    def holding(self, weights: Tensors) -> Any:
        return filled(self.empty(), weights)

    def designed(self, seed: int, kept: Tensors | None = None) -> Any:
        """With the `kept` weights that fit, and others that bury no fault and are bfloat16's."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed % 2**63)
            model = self._built()
            for name, weight in stored(model).items():
                if kept and name in kept and kept[name].shape == weight.shape:
                    weight.data = kept[name]
                elif is_learnt(weight):
                    design(model.get_submodule(name.rpartition(".")[0]), weight)
                    weight.copy_(weight.bfloat16())
        return model

    def _built(self) -> Any:
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        with quietly():
            model = self.model_class._from_config(self.config(), dtype=torch.float32, **eager)
            model.tie_weights(recompute_mapping=False)
        return model.eval()


def stored(model: Any) -> dict[str, Any]:
    """What a checkpoint holds: a tied weight is there once, under its first name."""
    first: dict[int, tuple[str, Any]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def shapes_of(tensors: Tensors) -> Shapes:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def filled(model: Any, weights: Tensors, or_nan: bool = False) -> Any:
    """The model, sharing these weights. It need not use them all.

    With `or_nan`, a missing weight spoils only the outputs that depend on it.
    """
    for name, tensor in stored(model).items():
        if name in weights and weights[name].shape == tensor.shape:
            tensor.data = weights[name]
        elif or_nan and tensor.is_floating_point():
            tensor.data = torch.tensor(torch.nan).expand(tensor.shape)
        else:
            raise LookupError(f"No weight fits {name}.")
    return model


def is_learnt(tensor: Any) -> bool:
    """Not a fixed table, such as sinusoids. A buffer of zeros is a bias that training sets."""
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    return bool(tensor.requires_grad or not tensor.any())


def _underived(config: Any) -> Settings:
    settings = stated(config, (int, list, str, bool))
    for key in config.sub_configs:
        part: Any = getattr(config, key, None)
        if hasattr(part, "sub_configs"):
            settings[key] = _underived(part) | {"model_type": part.model_type}
    return settings
