"""A GGUF file as a subject. Its facts come from its header, and from declarations."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from redkey_properties.adapters.answering import pooled_like
from redkey_properties.adapters.gguf_file.engine import LEAST_ROOM, LlamaContext, Weights
from redkey_properties.adapters.gguf_file.header import Header
from redkey_properties.adapters.gguf_file.model import GgufModel, PoolingModel
from redkey_properties.adapters.gguf_file.tokenizer import tokenizer_of
from redkey_properties.adapters.kinds import declared_kind
from redkey_properties.subjects.base import Implied
from redkey_properties.subjects.models import Decoder, Encoder, EncoderDecoder, Model, Pooled
from redkey_properties.subjects.text import Tokenizer
from redkey_spec.errors import UsageError

_RANK = 4  # the pooling of a file with a classifier


def from_gguf(path: str | PathLike[str], /, **declared: Any) -> Model:
    """`declared` takes `kind` and the subject's keywords, and overrides what the file says."""
    path = Path(path)
    header, weights = Header(path), Weights(path)
    cacheless = not LlamaContext(weights, LEAST_ROOM, causal=False).has_cache
    kind = _kind(path, header, weights, cacheless, declared.pop("kind", None))
    window = header.setting("attention.sliding_window") or None
    runner = GgufModel(weights, causal=kind is not Encoder)
    vocab_size = declared.get("vocab_size", weights.vocab_size)
    limit = vocab_size if isinstance(vocab_size, int) else 0  # the subject refuses anything else
    named = {name: token for name, token in header.named_ids.items() if 0 <= token < limit}
    facts: dict[str, Any] = {
        "forward": runner.forward,
        "vocab_size": vocab_size,
        "max_length": header.setting("context_length"),
        "special_ids": sorted({*named.values(), *(i for i in header.unused_ids if i < limit)}),
        # Without `layers`, since the window may be that of only some of them.
        "window": window // 2 + 1 if window and cacheless else window,  # which spans both sides
        "edges": list(filter(None, [header.setting("rope.scaling.original_context_length")])),
        "precision": header.precision,
        "parameters": header.shapes,
    }
    if kind is Encoder:
        facts["mask_id"] = named.get("mask")
    elif kind is Decoder:
        # Either side comes to the same sequences, but `step` is padded only on the left.
        facts |= {"step": runner.step, "padding": Implied("left")}
        facts |= {"eos_id": named.get("eos"), "start_id": named.get("bos")}
    else:
        facts |= {"forward": runner.forward_from, "step": runner.step_from, "encode": runner.encode}
        facts |= {"eos_id": named.get("eos"), "start_id": header.setting("decoder_start_token_id")}
    if (facts | declared)["max_length"] is None:
        raise UsageError(f"{path} tells no context length. Give it, as in --declare max_length=N.")
    companions: dict[Any, Any] = {
        Tokenizer: partial(tokenizer_of, header, weights, kind is not Encoder)
    }
    model = kind(**facts | declared, companions=companions)
    if (pooling := header.setting("pooling_type")) and kind is not EncoderDecoder:
        labels = header.setting("classifier.output_labels") or [""]
        pooled = PoolingModel(weights, scores=len(labels) * (pooling == _RANK))
        companions[Pooled] = partial(pooled_like, model, pooled.forward, name=f"{path} pooled")
    return model


def _kind(
    path: Path, header: Header, weights: Weights, cacheless: bool, declared: Any
) -> type[Model]:
    """It is never inferred from what the model computes: a leaky decoder is no encoder."""
    possible: list[type[Model]]
    if weights.has_encoder and weights.has_decoder:
        possible, holds = [EncoderDecoder], "an encoder-decoder"
    elif weights.has_encoder or cacheless or header.is_encoder:
        possible, holds = [Encoder], "an encoder"
    else:  # declared an encoder, it gives its hidden states
        possible, holds = [Decoder, Encoder], "one stack"
    return declared_kind(declared, possible, f"{path} holds {holds}") if declared else possible[0]
