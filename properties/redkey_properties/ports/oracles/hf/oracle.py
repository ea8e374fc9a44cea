"""A model of transformers as an oracle."""

import json
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from redkey_impl.arrays import Array, Weights
from redkey_properties.adapters.hf.calls import OneStack, TwoStacks
from redkey_properties.adapters.hf.quiet import quietly
from redkey_properties.adapters.hf.subject import from_transformers
from redkey_properties.adapters.hf.tiny import gist
from redkey_properties.engine.findings import Stop, inconclusive
from redkey_properties.inside.watching import See, watched_modules
from redkey_properties.ports.causes.table import Fault, ModelCause
from redkey_properties.ports.oracles.forms import Form, Settings
from redkey_properties.ports.oracles.hf import causes
from redkey_properties.ports.oracles.hf.arithmetic import computing_in
from redkey_properties.ports.oracles.hf.blueprint import (
    Blueprint,
    Setting,
    Tensors,
    filled,
    stored,
)
from redkey_properties.ports.oracles.hf.causes.body import Alteration
from redkey_properties.ports.oracles.hf.fields import reads_pad_id
from redkey_properties.ports.oracles.hf.forms import forms_of
from redkey_properties.ports.oracles.hf.sites import OTHER_MEDIA, Site, main_output, sites_of
from redkey_properties.ports.oracles.oracle import (
    Arguments,
    Oracle,
    Outline,
    is_routed,
    real_tokens,
)
from redkey_properties.subjects.models import Decoder

_MOST_BUILDS = 64  # that are kept, each with other settings; they all share the weights
_BEFORE_FINAL_NORM = Setting("tie_last_hidden_states", False)


class _Build:
    """One model, and the means to call it."""

    def __init__(self, model: Any) -> None:
        self.model, self.two_stacks = model, OneStack(model).takes("decoder_input_ids")
        kind: type[OneStack | TwoStacks] = TwoStacks if self.two_stacks else OneStack
        self.whole, self.body = kind(model), kind(model.base_model)
        self.with_states = kind(model, wrapper=partial(model, output_hidden_states=True))
        head = model.get_output_embeddings()
        self.has_head = model.base_model is not model or head is not None
        self._head_in_body = any(module is head for module in model.base_model.modules())
        self._sites: list[Site] = []

    def sites(self, stacks: Collection[str]) -> list[Site]:
        self._sites = self._sites or sites_of(self.model, tuple(stacks))
        return self._sites

    def states_key(self, stack: str) -> str:
        return f"{stack}_hidden_states" if self.two_stacks else "hidden_states"

    def run(self, inputs: dict[str, Any], logits: bool) -> Any:
        """[B,T,D], or [B,labels]."""
        if self._head_in_body and not logits:
            return self.with_states.forward(**inputs)[self.states_key("decoder")][-1]
        return main_output((self.whole if logits else self.body).forward(**inputs))


class TransformersOracle(Oracle):
    """It runs models of its own, which share the weights that it is given and never write them."""

    NAME = "transformers"

    def __init__(self, blueprint: Blueprint, model: Any, longest: int | None = None) -> None:
        """The model is one that the blueprint built. `longest` limits its rows."""
        self.blueprint, self._plain, self._longest = blueprint, _Build(model), longest
        self.weights: Tensors = {name: tensor.detach() for name, tensor in stored(model).items()}
        self._as_built = model.state_dict()  # a pass may change a model's weights, as RWKV's does
        self._shared = {tensor.untyped_storage().data_ptr() for tensor in self.weights.values()}
        self._changed = lru_cache(_MOST_BUILDS)(self._build_with)

    @classmethod
    def like(cls, model: Any) -> Self:
        blueprint = Blueprint.of(model)
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return cls(blueprint, blueprint.holding(weights))

    def tried(self) -> Self:
        """Itself, or whatever the model raises on a short text."""
        _ = self.outline
        return self

    @property
    def config(self) -> Blueprint:
        return self.blueprint

    @cached_property
    def settings(self) -> Settings:
        return dict(json.loads(json.dumps(self.blueprint.config().to_diff_dict())))

    @cached_property
    def forms(self) -> Sequence[Form]:
        return forms_of(self.blueprint.config(), self.settings)

    @property
    def sites(self) -> list[Site]:
        return self._plain.sites(self.outline.stacks)

    @cached_property
    def causes(self) -> Sequence[ModelCause]:
        return causes.of_model(self.blueprint, self.sites, self.weights)

    @cached_property
    def names(self) -> Collection[str]:
        return [site.name for site in self.sites]

    @cached_property
    def outline(self) -> Outline:
        build, model = self._plain, self._plain.model
        with quietly():
            subject = from_transformers(model)
        ids = np.setdiff1d(range(subject.vocab_size), [*subject.reserved_ids, 0])[None, :8]
        inputs = dict.fromkeys(subject.CALLS["forward"].given, ids)
        hidden = self._run(build, inputs, False, "float32")
        logits = self._run(build, inputs, True, "float32") if build.has_head else hidden[..., :0]
        if hidden.shape[:-1] != ids.shape:
            raise ValueError("It does not give one hidden state for each token.")
        kinds = ("decoder",) if isinstance(subject, Decoder) else ("encoder",)
        sites = build.sites(("encoder", "decoder") if build.two_stacks else kinds)
        reach = {key: getattr(subject, key) for key in ("window", "chunk", "layers")}
        return Outline(
            stacks=_depths(sites, model.config, build.two_stacks),
            vocab_size=subject.vocab_size,
            max_length=min(subject.max_length, self._longest or subject.max_length),
            width=hidden.shape[-1],
            heads=getattr(model.config.get_text_config(decoder=True), "num_attention_heads", 0),
            parameters=model.num_parameters(),
            arguments=list(subject.extras["forward"]),
            head_width=logits.shape[-1],
            pooled=logits.ndim == 2,
            routed=is_routed(site.name for site in sites),
            pad_id=subject.pad_id,
            start_id=getattr(subject, "start_id", None),
            eos_id=getattr(subject, "eos_id", None),
            special_ids=sorted(subject.reserved_ids),
            not_text=_not_text(model, subject.pad_id, pooled=logits.ndim == 2),
            reach=reach if subject.window or subject.chunk else {},
        )

    def outputs(
        self,
        inputs: Arguments,
        logits: bool,
        faults: Sequence[Fault] = (),
        precision: str = "",
        see: See | None = None,
    ) -> Array:
        keep, alteration = real_tokens(inputs), Alteration()
        for fault in faults:
            alteration = fault.alter(alteration, self.outline.stacks)
        try:
            build = self._changed(alteration.settings) if alteration.settings else self._plain
            outputs = self._run(build, inputs, logits, precision, alteration, see)
            return outputs if outputs.ndim == 2 else outputs[keep]
        except Exception as error:
            if not faults:
                raise Stop(inconclusive(f"transformers itself raises {gist(error)}")) from None
        # This model can't have that fault.
        outline = self.outline
        count = len(keep) if logits and outline.pooled else keep.sum()
        return np.full((count, outline.head_width if logits else outline.width), np.nan)

    def states(self, inputs: Arguments, precision: str = "") -> dict[str, Array]:
        states: dict[str, Any] = {}
        normed, bare = (
            self._hidden_states(build, inputs, precision)
            for build in (self._plain, self._changed((_BEFORE_FINAL_NORM,)))
        )
        for stack, depth in self.outline.stacks.items():
            key = self._plain.states_key(stack)
            if len(bare.get(key) or ()) == depth + 1:
                names = [f"{stack}.{layer}" for layer in ("embeddings", *range(depth), "last")]
                states |= dict(zip(names, (*bare[key], normed[key][-1]), strict=True))
        return {name: state.numpy() for name, state in states.items()}

    def telling_faults(self) -> dict[str, Fault]:
        return causes.telling_faults(self.sites)

    def with_weights(self, change: Callable[[Weights], Weights]) -> Self:
        own = stored(self._plain.model)
        learnt = {
            name: w.float().numpy() for name, w in self.weights.items() if own[name].requires_grad
        }
        changed = {name: torch.as_tensor(weight) for name, weight in change(learnt).items()}
        model = self.blueprint.holding({**self.weights, **changed})
        other = type(self)(self.blueprint, model, self._longest)
        vars(other)["outline"] = self.outline
        return other

    def save(self, folder: Path) -> None:
        with quietly():
            self._plain.model.save_pretrained(folder, state_dict=dict(self._as_built))

    def _build_with(self, settings: tuple[Setting, ...]) -> _Build:
        changed = self.blueprint.changed(settings)
        if json.loads(changed.text) == json.loads(self.blueprint.text):
            return self._plain
        return _Build(filled(changed.empty(), self.weights, or_nan=True))

    def _run(
        self,
        build: _Build,
        inputs: Arguments,
        logits: bool,
        precision: str = "",
        alteration: Alteration | None = None,
        see: See | None = None,
    ) -> Array:
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        with quietly(), computing_in(precision, self._shared), ExitStack() as edits:
            if alteration and alteration.edits:
                alteration.enter(build.sites(self.outline.stacks), edits)
            if see:
                edits.enter_context(watched_modules(build.model, see))
            return np.asarray(build.run(tensors, logits).numpy())

    def _hidden_states(self, build: _Build, inputs: Arguments, precision: str) -> Any:
        tensors = {name: torch.tensor(array) for name, array in inputs.items()}
        with quietly(), computing_in(precision, self._shared):
            return build.with_states.forward(**tensors)


def _not_text(model: Any, pad_id: int | None, pooled: bool) -> list[int]:
    configs = model.config, model.config.get_text_config(decoder=True)
    settings = [item for config in configs for item in vars(config).items()]
    ids = [value for key, value in settings if "token" in key and OTHER_MEDIA.search(key)]
    if pooled or reads_pad_id(type(model)):  # a classifier may look for the last other id
        ids.append(pad_id)
    return [token for token in ids if type(token) is int]


def _depths(sites: Sequence[Site], config: Any, two_stacks: bool) -> dict[str, int]:
    stacks = ("encoder", "decoder") if two_stacks else (sites[0].stack,)
    depths = {s: 1 + max((p.layer or 0 for p in sites if p.stack == s), default=0) for s in stacks}
    if not two_stacks and depths[stacks[0]] == 1:  # one layer may be run several times
        return {stacks[0]: getattr(config, "num_hidden_layers", 1)}
    return depths
