"""Faults in the activation, the dense layers, the stack, the embeddings and the head."""

from dataclasses import replace
from typing import Any

import numpy as np

from redkey_impl.arrays import Array
from redkey_impl.models import AnyModel
from redkey_impl.models.blocks import Transformer
from redkey_properties.engine.diagnose import FitRange
from redkey_properties.ports.causes.altering import (
    configured,
    in_ops,
    in_places,
    in_weights,
    key_of,
    overriding,
    renamed,
)
from redkey_properties.ports.causes.table import (
    At,
    Part,
    cause,
    instead,
    not_in_the_reference,
)
from redkey_properties.reference.rounding import Bfloat16, Float16
from redkey_spec.configs.config import Config

_FORMS = {
    "gelu": "erf GELU",
    "gelu_tanh": "tanh GELU",
    "gelu_sigmoid": "sigmoid (quick) GELU",
    "relu": "ReLU",
    "relu2": "squared ReLU",
    "silu": "SiLU",
    "identity": "missing",
}


@cause(
    "activation.other",
    lambda forms: instead(
        f"the activation{{where}} is {_FORMS[forms[1]]}", _FORMS.get(forms[0], "")
    ),
    Part.FEED_FORWARD,
    Part.HEAD,
    places={"": "", "feed_forward": "the feed-forward network", "transform": "the head"},
    values=lambda c: [(c.activation, form) for form in _FORMS if form != c.activation],
)
def activation(model: AnyModel, at: At, forms: tuple[str, str]) -> AnyModel:
    asked, used = forms

    def activate(plain: Any, x: Array, form: str) -> Array:
        form = used if form == asked else form
        if form == "gelu_sigmoid":
            return plain(1.702 * x, "silu") / 1.702
        if form == "relu2":
            return plain(x, "relu") ** 2
        return x if form == "identity" else plain(x, form)

    return in_ops(model, at, activate=activate)


@cause(
    "activation.gate_swapped",
    "the gate and the linear half are swapped{where}",
    Part.FEED_FORWARD,
    applies=lambda config: config.gated,
)
def gate_swapped(model: AnyModel, at: At, _: None) -> AnyModel:
    return renamed(model, at, {"gate": "up", "up": "gate"})


_DENSE = Part.ATTENTION, Part.FEED_FORWARD, Part.HEAD  # the parts that have dense layers
_SQUARE = {
    "query": "the query projection",
    "key": "the key projection",
    "value": "the value projection",
    "output": "attention's output projection",
    "query|key|value": "the query, key and value projections",
    "attention|cross": "all of attention's projections",
    "transform": "the head's dense layer",
}


@cause("weights.transposed", "a square matrix is transposed{where}", *_DENSE, places=_SQUARE)
def transposed(model: AnyModel, at: At, _: None) -> AnyModel:
    return in_weights(model, at, ".weight", lambda w: w.T if w.shape == w.T.shape else w)


_BIASED = {
    "": "every dense layer",
    **_SQUARE,
    "feed_forward": "the feed-forward network",
    "up": "the feed-forward network's first layer",
    "down": "the feed-forward network's second layer",
    r"^lm($|\.bias)": "the logits",
}


def _has_biases(config: Config) -> bool:
    return config.has_bias("query") or config.has_bias("up")


@cause(
    "weights.no_bias",
    lambda name: "`{value}` is left out{where}" if name else "the bias is missing{where}",
    *_DENSE,
    Part.ROUTING,
    Part.NORM,
    places=_BIASED,
    applies=_has_biases,
)
def no_bias(model: AnyModel, at: At, _: None) -> AnyModel:
    return in_ops(model, at, linear=lambda plain, x, weight, _: plain(x, weight, None))


# Only ever tried as a guess, with the option's key as its value: a search finds `no_bias`.
biases_ignored = cause(
    "weights.biases_ignored",
    "`{value}` is ignored: the bias is missing{where}",
    *_DENSE,
    places=_BIASED,
    values=lambda _: (),
)(no_bias.body)
not_added = not_in_the_reference(
    "weights.not_added", "nothing is added{where}", Part.EMBEDDING, Part.POSITION, Part.FEED_FORWARD
)

_ROUNDINGS = {"float16": Float16().round, "bfloat16": Bfloat16().round}


@cause(
    "weights.rounded",
    "weights{where} are rounded to {value[0]} (if that is meant, declare it as `precision=`)",
    # Converters often leave the vectors as they are.
    values=lambda _: [(name, least_rank) for name in _ROUNDINGS for least_rank in (1, 2)],
)
def rounded_weights(model: AnyModel, at: At, choice: tuple[str, int]) -> AnyModel:
    name, least_rank = choice
    return in_weights(model, at, "", lambda w: _ROUNDINGS[name](w) if w.ndim >= least_rank else w)


_ORDERS = {
    "reversed": "the layers run in reverse order{where}",
    "first": "every layer has the first one's weights{where}",
}


@cause("layers.order", _ORDERS.__getitem__, values=lambda _: _ORDERS)
def layer_order(model: AnyModel, at: At, order: str) -> AnyModel:
    weights = dict(model.weights)
    for name in weights:
        match name.split(".", 2):
            case stack, index, rest if index.isdigit() and at(f"{stack}."):
                other = model.config.stacks[stack] - 1 - int(index) if order == "reversed" else 0
                weights[name] = model.weights[f"{stack}.{other}.{rest}"]
    return replace(model, weights=weights)


@cause("layers.last_skipped", "the last layer is not run{where}")
def last_layer_skipped(model: AnyModel, at: At, _: None) -> AnyModel:
    last = {f"{stack}.{n - 1}" for stack, n in model.config.stacks.items() if at(f"{stack}.")}
    return in_places(model, last.__contains__, layer=lambda _, x, context: x)


@cause(
    "layers.even_stacks",
    "the decoder runs only as many layers as the encoder; the checkpoint gives it more",
    applies=lambda config: config.stacks.get("decoder", 0) > config.layers,
    option=key_of("decoder_layers"),
)
def even_stacks(model: AnyModel, at: At, _: None) -> AnyModel:
    depth = min(model.config.stacks.values())
    return configured(model, decoder_layers=depth)


def _tokens_times(model: AnyModel, at: At, factor: float) -> AnyModel:
    def embed(plain: Any, stack: str, tokens: Array, *rest: Any) -> Array:
        return plain(stack, tokens * factor if at(f"{stack}.") else tokens, *rest)

    return overriding(model, embed=embed)


@cause(
    "embedding.scale_rule",
    lambda on: f"the token embeddings are {'' if on else 'not '}scaled by sqrt(width){{where}}",
    Part.EMBEDDING,
    values=lambda config: [not config.scale_embeddings],
    option=key_of("scale_embeddings"),
)
def embedding_scale(model: AnyModel, at: At, on: bool) -> AnyModel:
    return _tokens_times(
        model, at, model.config.width ** ((on - model.config.scale_embeddings) / 2)
    )


@cause(
    "embedding.rounded_scale",
    "the embeddings' scale, sqrt(width), is rounded to {value}{where}",
    Part.EMBEDDING,
    values=lambda _: _ROUNDINGS,
    applies=lambda config: config.scale_embeddings,
)
def rounded_embedding_scale(model: AnyModel, at: At, name: str) -> AnyModel:
    scale = np.sqrt(np.array([model.config.width], np.float32))
    return _tokens_times(model, at, (_ROUNDINGS[name](scale) / scale).item())


_FACTORS = FitRange([1.5], np.geomspace(1 / 16, 16, 9).tolist())


@cause(
    "embedding.factor",
    "the token embeddings are {value:g} times what they should be{where}",
    Part.EMBEDDING,
    fit_range=_FACTORS,
)
def embedding_factor(model: AnyModel, at: At, factor: float) -> AnyModel:
    return _tokens_times(model, at, factor)


_RESCALES = {
    0: "the output rescale is missing: a tied T5 head takes hidden states times 1/sqrt(width)",
    -0.5: "the output is rescaled by 1/sqrt(width), so the logits are that much too small",
    0.5: "the logits are sqrt(width) times too large",
}


@cause("head.scale_rule", _RESCALES.__getitem__, Part.HEAD, values=lambda _: _RESCALES)
def output_rescale(model: AnyModel, at: At, power: float) -> AnyModel:
    factor = model.config.width ** (power + 0.5 * model.config.scale_output)
    return in_ops(model, "lm".__eq__, linear=lambda plain, x, *rest: plain(x * factor, *rest))


@cause(
    "head.factor",
    "the output is rescaled: the logits are {value:g} times what they should be",
    Part.HEAD,
    fit_range=_FACTORS,
)
def output_factor(model: AnyModel, at: At, factor: float) -> AnyModel:
    return overriding(model, logits=lambda plain, hidden: plain(hidden) * factor)


@cause(
    "head.tied",
    "the head is tied to the token table; the checkpoint has an untied one of its own",
    Part.HEAD,
    applies=lambda config: not config.tied,
    option=key_of("tied"),
)
def tied_head(model: AnyModel, at: At, _: None) -> AnyModel:
    return configured(model, tied=True)


@cause(
    "head.bare",
    "the head's dense layer, activation and norm are skipped: hidden states go to the token table",
    Part.HEAD,
    applies=lambda config: "decoder" not in config.stacks,
)
def bare_head(model: AnyModel, at: At, _: None) -> AnyModel:
    return overriding(model, logits=lambda plain, x: Transformer.logits(plain.__self__, x))


@cause(
    "head.normalised",
    "the outputs are {value}, not logits",
    Part.HEAD,
    values=lambda _: ("log-probabilities", "probabilities"),
)
def normalised_output(model: AnyModel, at: At, form: str) -> AnyModel:
    def logits(plain: Any, hidden: Array) -> Array:
        scores = plain(hidden)
        logs = scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True)
        return np.exp(logs) if form == "probabilities" else logs

    return overriding(model, logits=logits)


# Each field of a configuration makes this its own, with its values and its parts.
as_if = not_in_the_reference("config.setting", "it behaves as if {value}", whole_model=True)
