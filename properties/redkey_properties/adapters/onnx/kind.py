"""Whether a graph is meant as an encoder, a decoder or both.

That is never inferred from what the graph computes: a decoder that leaks is no encoder.
"""

from typing import Any

from redkey_properties.adapters.kinds import declared_kind
from redkey_properties.adapters.onnx.families import DECODERS, ENCODERS, OBEYED_BY
from redkey_properties.adapters.onnx.model import OnnxModel
from redkey_properties.adapters.onnx.settings import Settings
from redkey_properties.subjects.models import Decoder, Encoder, EncoderDecoder, Model
from redkey_spec.errors import UsageError

# Settings that choose the mask. `is_decoder: false` is none: GPT-2's own file may have it.
_SWITCHES: list[tuple[str, Any, type[Model]]] = [
    ("is_encoder_decoder", True, Encoder),  # of its two stacks, only that needs no second input
    ("use_bidirectional_attention", True, Encoder),
    ("use_bidirectional_attention", "all", Encoder),
    ("is_causal", False, Encoder),
    ("is_decoder", True, Decoder),
    ("is_causal", True, Decoder),
    ("causal", True, Decoder),
    ("causal", False, Encoder),
    ("attn_type", "uni", Decoder),
    ("attn_type", "bi", Encoder),
]
# These hold in any family. `is_causal: true` does not: only some of an encoder's kernels obey it.
_UNIVERSAL = {("is_encoder_decoder", Encoder), ("is_causal", Encoder)}
# Causal classes that don't keep to transformers' convention of ending in ForCausalLM.
_ALSO_CAUSAL = {
    *("BertLMHeadModel", "BTLMLMHeadModel", "CTRLLMHeadModel", "GPT2LMHeadModel"),
    *("JAISLMHeadModel", "OpenAIGPTLMHeadModel", "QWenLMHeadModel"),
}


def kind_of(model: OnnxModel, settings: Settings, declared: Any) -> type[Model] | None:
    evident = EncoderDecoder if model.has_source else Decoder if model.presents else None
    if declared:
        inputs = {Decoder: "a decoder", EncoderDecoder: "an encoder-decoder", None: "one stack"}
        because = f"{model.graph.path} has the inputs of {inputs[evident]}"
        return declared_kind(declared, [evident] if evident else [Encoder, Decoder], because)
    if not settings:
        return evident or (Encoder if "segments" in model.roles else None)
    segmented = Encoder if "type_vocab_size" in settings else None
    usual = _of_classes(settings) or _of_family(settings)
    return evident or _switched(model, settings, usual) or usual or segmented


def _switched(
    model: OnnxModel, settings: Settings, usual: type[Model] | None
) -> type[Model] | None:
    """A setting overrules the `usual` kind only where the model is known to read it."""
    for key, value, kind in _SWITCHES:
        if settings.get(key) != value:
            continue
        obeyed = str(settings.get("model_type")) in OBEYED_BY.get(key, ())
        if usual in (None, kind) or obeyed or (key, kind) in _UNIVERSAL:
            return kind
        raise UsageError(
            f"The config.json of {model.graph.path} has {key}={value!r}, against its class or "
            "model_type, which may never read that key. Give the kind, as in --declare "
            "kind=encoder or kind=decoder."
        )
    return None


def _of_classes(settings: Settings) -> type[Model] | None:
    classes = settings.get("architectures")
    names = [str(name) for name in classes] if isinstance(classes, list) else []
    causal = any(name.endswith("ForCausalLM") or name in _ALSO_CAUSAL for name in names)
    masked = any(name.endswith("ForMaskedLM") for name in names)
    if causal == masked:
        return None
    return Decoder if causal else Encoder


def _of_family(settings: Settings) -> type[Model] | None:
    family = str(settings.get("model_type"))
    if family in DECODERS:
        return Decoder
    return Encoder if family in ENCODERS else None
