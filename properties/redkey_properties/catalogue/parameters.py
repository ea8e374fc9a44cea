"""Models that are not the size that they declare, and honest ways to list parameters."""

from dataclasses import replace
from typing import Any

from redkey_impl.arrays import Array
from redkey_impl.checkpoints.names import places
from redkey_impl.models import Gpt, tiny_model
from redkey_properties.catalogue import fault, honest
from redkey_properties.reference import as_subject
from redkey_spec.config_json import to_json
from redkey_spec.configs import tiny
from redkey_spec.subject import Subject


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
