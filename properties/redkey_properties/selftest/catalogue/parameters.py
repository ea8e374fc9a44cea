"""Models that are not the size that they declare, and honest ways to list parameters."""

from dataclasses import replace
from typing import Any

from redkey_impl.arrays import Array
from redkey_impl.checkpoints.names import places
from redkey_impl.models import Gpt, tiny_model
from redkey_impl.weights import shapes
from redkey_properties.reference.models import as_subject
from redkey_properties.selftest.catalogue import fault, honest
from redkey_properties.subjects.base import Subject
from redkey_spec.configs.config_json import to_json
from redkey_spec.configs.presets import tiny


def _built_otherwise(family: str, **changes: Any) -> Subject:
    """A sound model with these changes, which declares the configuration without them."""
    return as_subject(tiny_model(family, **changes), config=tiny(family))


@fault("parameters.count")
def one_layer_short() -> Subject:
    """The loop that builds the layers stops one early."""
    return _built_otherwise("bert", layers=1)


@fault("parameters.count")
def narrow_feed_forward() -> Subject:
    """The feed-forward network is twice as wide as the model, not four times."""
    return _built_otherwise("gpt2", inner_width=64)


@fault("parameters.count")
def flan_without_its_gate() -> Subject:
    """Flan-T5 is built with the original T5's feed-forward network."""
    return _built_otherwise("flan-t5", gated=False)


@fault("parameters.count")
def final_norm_never_built() -> Subject:
    """GPT-2 normalises before each sub-layer, but not after the last."""

    class Unfinished(Gpt):
        def finish(self, stack: str, x: Array) -> Array:
            return x

    model = tiny_model("gpt2")
    weights = {name: w for name, w in model.weights.items() if "final_norm" not in name}
    return as_subject(Unfinished(model.config, weights))


@honest
def bert_without_a_pooler() -> Subject:
    """BERT with its masked-token head alone."""
    return _built_otherwise("bert", task="lm", pooler=False)


@honest
def padded_vocabulary_and_untied_head() -> Subject:
    """The token table is rounded up to a multiple of 64, and the head has its own."""
    return _built_otherwise("gpt2", vocab_size=128, tied=False)


@honest
def parameters_as_transformers_lists_them() -> Subject:
    """Shapes under other names, with fused projections, beside the dict of a config.json."""
    model = tiny_model("gpt2")
    listed = {place.name: place.shape for place in places(model.config)}
    return replace(as_subject(model), parameters=listed, config=to_json(model.config))


def _listing(family: str, parameters: dict[str, Any], **facts: Any) -> Subject:
    """A sound model, of which these are said to be the parameters."""
    return as_subject(tiny_model(family), parameters=parameters, **facts)


def _packed(family: str, **changes: Any) -> dict[str, Any]:
    """What torch lists after dynamic quantising: the tables and the norms."""
    listed = shapes(tiny(family, **changes))
    dense = {name.removesuffix("weight") for name in listed if name.endswith(".weight")}
    return {name: shape for name, shape in listed.items() if not name.startswith(tuple(dense))}


def _with_scales(family: str, **changes: Any) -> dict[str, Any]:
    """Each matrix, with a scale for each of its columns."""
    listed = shapes(tiny(family, **changes))
    return listed | {f"{name}.scale": shape[1:] for name, shape in listed.items() if shape[1:]}


@honest
def int8_with_scales_and_packed_layers() -> Subject:
    """The listed count is off, as quantising leaves it."""
    return _listing("gpt2", _packed("gpt2") | {"tokens.scale": (96,)}, precision="int8")


@fault("parameters.count")
def packed_int8_one_layer_short() -> Subject:
    """The matrices are hidden, but a layer's norms are missing too."""
    return _listing("gpt2", _packed("gpt2", layers=1), precision="int8")


@fault("parameters.count")
def scaled_int8_with_narrow_feed_forward() -> Subject:
    """Scales blur the count, but the matrices are too small."""
    return _listing("gpt2", _with_scales("gpt2", inner_width=80), precision="int8")


@fault("parameters.count")
def stray_matrices_weigh_as_a_table() -> Subject:
    """Three matrices too many add up to an untied head."""
    return _listing(
        "gpt2", shapes(tiny("gpt2")) | {f"stray.{n}": (32, 32 + n) for n in (-4, -2, 6)}
    )


@fault("parameters.count")
def positions_weigh_as_padding() -> Subject:
    """The position table has 32 rows too many, as a vocabulary padded to 128 would."""
    return _built_otherwise("gpt2", max_length=96)


@fault("parameters.count")
def projection_missing_beside_a_pooler() -> Subject:
    """One attention has no output projection, which weighs as much as the pooler."""
    config = tiny("bert", pooler=True)
    listed = {
        name: shape for name, shape in shapes(config).items() if ".0.attention.out" not in name
    }
    return _listing("bert", listed, config=config)


@fault("parameters.count")
def logits_without_berts_head() -> Subject:
    """The logits come straight from the token table, with no dense layer, norm or bias."""
    listed = shapes(tiny("bert"))
    return _listing("bert", {name: listed[name] for name in listed if not name.startswith("lm.")})
