"""The NumPy reference as an oracle."""

import json
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from redkey_impl import checkpoints
from redkey_impl.arrays import Array, Ids, Weights
from redkey_impl.models import AnyModel, Bert, TextToText, build
from redkey_impl.ops import Ops
from redkey_impl.weights import shapes
from redkey_properties.inside.watching import See, watched_ops
from redkey_properties.ports.causes import (
    CAUSES,
    altered,
    attention,
    norms,
    rotary,
    routing,
    wiring,
)
from redkey_properties.ports.causes.altering import overriding
from redkey_properties.ports.causes.table import Fault, ModelCause
from redkey_properties.ports.oracles.forms import (
    AS_4_WROTE,
    AS_5_WRITES,
    Form,
    Settings,
    as_written,
    thinned,
)
from redkey_properties.ports.oracles.oracle import Arguments, Oracle, Outline, real_tokens
from redkey_properties.reference.rounding import EMULATIONS
from redkey_spec.configs.config import Config
from redkey_spec.configs.config_json import from_json, to_json
from redkey_spec.configs.counts import count
from redkey_spec.configs.published import as_4_wrote, as_5_writes, nullable_keys, optional_keys


class Float64Ops(Ops):
    """Float64 from the first step on, without a second copy of the weights."""

    def embed(self, name: str, table: Array, ids: Ids) -> Array:
        return table[ids].astype(np.float64)


class ReferenceOracle(Oracle):
    NAME = "the reference"

    def __init__(self, config: Config, weights: Callable[[], Weights]) -> None:
        """The weights are made only when they are needed."""
        self._config, self._weights = config, weights
        self._models: dict[str, AnyModel] = {}  # by precision

    @property
    def config(self) -> Config:
        return self._config

    @cached_property
    def settings(self) -> Settings:
        """Each thing is spelt as both releases of transformers spell it."""
        dtype = dict.fromkeys(("dtype", "torch_dtype"), "float32")
        return _published_keys(self.config) | to_json(self.config) | dtype

    @cached_property
    def forms(self) -> Sequence[Form]:
        config, own = self.config, self.settings
        return [
            as_written(AS_5_WRITES, own, as_5_writes(config)),
            *(as_written(AS_4_WROTE, own, each) for each in _spellings(as_4_wrote(config))),
            *thinned(own, optional_keys(config), nullable_keys(config), from_json),
        ]

    @property
    def causes(self) -> Sequence[ModelCause]:
        return [cause for cause in CAUSES if cause.body]

    @cached_property
    def names(self) -> Collection[str]:
        return list(shapes(self.config))

    @cached_property
    def outline(self) -> Outline:
        config = self.config
        understood = {
            "keep": True,
            "source_keep": len(config.stacks) == 2,
            "positions": config.layout.positions != "relative_bias",
            "segments": config.segments > 1,
        }
        endings = map(config.token, (config.eos_id, *config.other_eos_ids))
        windowed = all(config.windows) and config.window < config.max_length
        labels = 2 if config.task in ("answer", "nsp") else len(config.labels)
        pooled = config.task in ("classify", "nsp")
        # RoBERTa does not count the pad id, and a decoder's classifier looks for the last other.
        reads_pad = config.family == "roberta" or (pooled and "decoder" in config.stacks)
        return Outline(
            stacks=config.stacks,
            vocab_size=config.vocab_size,
            max_length=config.max_length,
            width=config.width,
            heads=config.heads,
            parameters=count(config),
            arguments=[name for name in understood if understood[name]],
            head_width=config.vocab_size if config.has_lm_head else labels,
            pooled=pooled,
            routed=bool(config.experts),
            pad_id=config.token(config.pad_id),
            start_id=config.token(config.start_id),
            eos_id=config.token(config.eos_id),
            special_ids=[i for i in endings if i is not None],
            not_text=[config.pad_id] if reads_pad and config.pad_id is not None else [],
            # One layer that reads the whole past is enough to reach any token.
            reach={"window": config.window} if windowed else {},
        )

    def outputs(
        self,
        inputs: Arguments,
        logits: bool,
        faults: Sequence[Fault] = (),
        precision: str = "",
        see: See | None = None,
    ) -> Array:
        model = self._model_in(precision)
        try:
            faulty = altered(model, faults)
            watched = replace(faulty, ops=watched_ops(faulty.ops, see)) if see else faulty
            return self._outputs_of(watched, inputs, logits)
        except Exception:
            if len(faults) < 2:
                raise
        # Each cause is written alone, so two may not go together. Then they explain nothing.
        return np.full_like(self._outputs_of(model, inputs, logits), np.nan)

    def _outputs_of(self, model: AnyModel, inputs: Arguments, logits: bool) -> Array:
        hidden, keep = model.hidden(**inputs), real_tokens(inputs)
        if not logits:
            return hidden[keep]
        if not self.outline.pooled:
            head = self.config.has_lm_head
            return model.logits(hidden[keep]) if head else model.linear("task", hidden[keep])
        assert not isinstance(model, TextToText)
        if isinstance(model, Bert) and self.config.task == "nsp":
            return model.linear("nsp", model.pool(hidden))
        return model.classify(hidden) if isinstance(model, Bert) else model.classify(hidden, keep)

    def states(self, inputs: Arguments, precision: str = "") -> dict[str, Array]:
        model, trace = self._model_in(precision), dict[str, Array]()
        model.hidden(**inputs, trace=trace)
        states = {name: state for name, state in trace.items() if name.count(".") == 1}
        for stack, depth in self.config.stacks.items():
            states[f"{stack}.last"] = model.finish(stack, states[f"{stack}.{depth - 1}"])
        return states

    def telling_faults(self) -> dict[str, Fault]:
        config = self.config
        faults = {
            "an epsilon 10 times too large": norms.epsilon(10 * config.epsilon),
            "an unbiased variance": norms.unbiased_variance(),
            "an attention scale that is 2% off": attention.scale_factor(1.02),
        }
        if other := {"gelu": "gelu_tanh", "gelu_tanh": "gelu"}.get(config.activation):
            faults["the other form of GELU"] = wiring.activation((config.activation, other))
        faults["an attention scale that is 30% off"] = attention.scale_factor(0.7)
        if config.layout.positions == "rotary":
            faults["a rotary base 10 times too large"] = rotary.base(10 * config.rotary_base)
        if config.experts:
            faults["experts' weights left unnormalised"] = routing.shares(routing.NOT_RENORMALISED)
        if config.chosen_experts > 1:
            faults["one expert too few"] = routing.number_chosen(config.chosen_experts - 1)
        return faults

    def with_weights(self, change: Callable[[Weights], Weights]) -> Self:
        return type(self)(self.config, lambda: change(self._model.weights))

    def save(self, folder: Path) -> None:
        path = checkpoints.save(self._model, folder) / "config.json"
        path.write_text(json.dumps(self.settings, indent=2, sort_keys=True) + "\n")

    @cached_property
    def _model(self) -> AnyModel:
        return build(self.config, self._weights(), Ops())

    def _model_in(self, precision: str) -> AnyModel:
        if precision not in self._models:
            model = replace(self._model, ops=EMULATIONS[precision]() if precision else Float64Ops())
            # Padding takes its slot's position, as in most ports. That shows if the mask leaks.
            self._models[precision] = overriding(
                model, positions=lambda plain, ids, _, slots: plain(ids, None, slots)
            )
        return self._models[precision]


def _spellings(settings: Settings) -> Iterator[Settings]:
    """YaRN is older than the word `rope_type`, so it is published with that or with `type`."""
    yield settings
    scaling = dict(settings.get("rope_scaling") or {})
    if scaling.pop("rope_type", None) == "yarn":
        yield settings | {"rope_scaling": scaling | {"type": "yarn"}}


def _published_keys(config: Config) -> dict[str, Any]:
    """Keys that change no output, but that a port may read because published files have them."""
    dropouts = {
        "bert": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
        "roberta": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
        "t5": ("dropout_rate",),
        "bart": ("dropout", "attention_dropout", "activation_dropout"),
        **dict.fromkeys(("gpt1", "gpt2"), ("embd_pdrop", "attn_pdrop", "resid_pdrop")),
    }.get(config.family, ("attention_dropout",))
    keys = dict.fromkeys(dropouts, 0.1) | {"is_encoder_decoder": len(config.stacks) == 2}
    keys |= {"normalize_before": False} if config.family == "bart" else {}
    return keys | ({"n_ctx": config.max_length} if config.family.startswith("gpt") else {})
