"""BERT, GPT, T5 and BART. A model is a configuration, its weights, and the operations to use."""

from typing import Any

from redkey_impl.arrays import Weights
from redkey_impl.fast_ops import FastOps
from redkey_impl.models.bart import Bart
from redkey_impl.models.bert import Bert, Roberta
from redkey_impl.models.blocks import Cache, Context, Source, Transformer
from redkey_impl.models.encoder_decoder import TextToText
from redkey_impl.models.gpt import Gpt
from redkey_impl.models.t5 import T5
from redkey_impl.ops import Ops
from redkey_impl.weights import designed_weights
from redkey_spec.configs.config import Config
from redkey_spec.configs.presets import tiny

__all__ = [
    "T5",
    "AnyModel",
    "Bart",
    "Bert",
    "Cache",
    "Context",
    "Gpt",
    "Roberta",
    "Source",
    "TextToText",
    "Transformer",
    "build",
    "tiny_model",
]

AnyModel = Bert | Gpt | TextToText

CLASSES: dict[str, type[AnyModel]] = {
    "bert": Bert,
    "roberta": Roberta,
    "gpt1": Gpt,
    "gpt2": Gpt,
    "t5": T5,
    "bart": Bart,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma2", "mixtral"), Gpt),
}


def build(config: Config, weights: Weights, ops: Ops | None = None) -> AnyModel:
    return CLASSES[config.family](config, weights, ops or FastOps())


def tiny_model(family: str, seed: int = 0, ops: Ops | None = None, **changes: Any) -> AnyModel:
    """A tiny model whose tokens weigh about as much as its biases, so that every one shows."""
    config = tiny(family, **changes)
    scale = config.width**0.5 if config.scale_embeddings else 1
    return build(config, designed_weights(config, seed, embeddings=0.5 / scale), ops)
