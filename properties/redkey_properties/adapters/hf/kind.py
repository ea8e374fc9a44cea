"""Whether a transformers model is an encoder, a decoder or both, and if it has a language head."""

from collections.abc import Mapping
from typing import Any

from redkey_properties import frameworks
from redkey_properties.adapters.hf.calls import OneStack
from redkey_properties.adapters.hf.source import names_in_forward, reads_setting
from redkey_properties.adapters.kinds import declared_kind
from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.models import Decoder, Encoder, EncoderDecoder, Model
from redkey_spec.errors import UsageError

# The auto classes with a language head, and the kind of subject that each builds.
HEADS: dict[str, type[Model]] = {
    "AutoModelForSeq2SeqLM": EncoderDecoder,
    "AutoModelForMaskedLM": Encoder,
    "AutoModelForCausalLM": Decoder,
}
# How an architecture that can read either way is told to be causal.
ONE_WAY = {"is_decoder": True, "causal": True, "attn_type": "uni"}
_CAUSAL_MASKS = {"create_causal_mask", "create_sliding_window_causal_mask"}
_TWO_WAY_MASKS = {"create_bidirectional_mask", "create_bidirectional_sliding_window_mask"}


def classes_of(auto: str) -> Mapping[str, str]:
    """For each model type, the name of the class that an auto class builds."""
    return getattr(import_optional("transformers", "hf"), auto)._model_mapping._model_mapping  # type: ignore[no-any-return]


def usual_head(config: Any) -> str | None:
    """The auto class for this configuration, where no class is named."""
    for auto, kind in HEADS.items():
        declined = kind is Encoder and _one_way_keys(config)
        fits = (kind is EncoderDecoder) == config.is_encoder_decoder and not declined
        if fits and config.model_type in classes_of(auto):
            return auto
    return None


def has_language_head(model: Any) -> bool:
    """A pretraining model with several heads gives no plain `logits`, and counts as having none."""
    return bool(_heads_of(model)) or (
        model.get_output_embeddings() is not None and OneStack(model).returns("logits")
    )


def has_loss_of(model: Any, kind: type[Model]) -> bool:
    """A head keeps its loss when a setting turns the mask: a causal one still shifts its labels."""
    kinds = {HEADS[auto] for auto in _heads_of(model)}
    return (kind, kinds) not in ((Encoder, {Decoder}), (Decoder, {Encoder}))


def kind_of(model: Any, declared: str | None) -> type[Model]:
    two_stacks = OneStack(model).takes("decoder_input_ids")
    if declared is not None:
        possible: list[type[Model]] = [EncoderDecoder] if two_stacks else [Encoder, Decoder]
        because = f"{type(model).__name__} has {'two stacks' if two_stacks else 'one stack'}"
        return declared_kind(declared, possible, because)
    if two_stacks:
        return EncoderDecoder
    if kind := _by_configuration(model) or _by_modules(model):
        return kind
    if _ignores_a_later_token(model):  # as a decoder should, and as a broken encoder does
        raise UsageError(
            f"Nothing in {type(model).__name__} says whether it is causal. Add --declare "
            'kind=decoder or kind=encoder, or give from_transformers kind="decoder" or "encoder".'
        )
    return Encoder


def _by_configuration(model: Any) -> type[Model] | None:
    text = model.config.get_text_config()
    if _reads_both_ways(text):
        return Encoder
    # transformers hands this to any model's attention, and only some kernels obey it.
    if getattr(text, "is_causal", None) is True and _ignores_a_later_token(model):
        return Decoder
    heads = _heads_of(model)
    if len(heads) != 1:  # it has no head, or one class serves both ways as the configuration says
        heads = [usual_head(model.config) or usual_head(text) or ""]
    if heads == ["AutoModelForMaskedLM"]:
        return None if _obeys_one_way(model) else Encoder
    return Decoder if heads == ["AutoModelForCausalLM"] or model.can_generate() else None


def _by_modules(model: Any) -> type[Model] | None:
    """By the masks that they build. CLIP's is causal, though its attention has is_causal=False."""
    names = names_in_forward(model)
    causal, two_way = bool(names & _CAUSAL_MASKS), bool(names & _TWO_WAY_MASKS)
    if causal != two_way:
        return Decoder if causal else Encoder
    flagged = any(getattr(module, "is_causal", False) for module in model.modules())
    if (causal and flagged) or _obeys_one_way(model):
        return Decoder
    return Encoder if two_way and getattr(model.config, "is_decoder", None) is False else None


def _ignores_a_later_token(model: Any) -> bool:
    ids = [[3, 4, 5], [3, 4, 6]]
    try:
        with frameworks.no_gradients():
            rows = import_optional("torch", "hf").tensor(ids, device=model.device)
            one, other = OneStack(model.base_model).forward(rows)[0]
            return bool(one[:2].allclose(other[:2], atol=1e-6))
    except Exception:  # the claims will meet this again, and show it
        return False


def _heads_of(model: Any) -> list[str]:
    """The auto classes that build its class, or one that it derives from."""
    lineage = {base.__name__ for base in type(model).__mro__}
    return [auto for auto in HEADS if any(name in lineage for name in classes_of(auto).values())]


def _one_way_keys(config: Any) -> list[str]:
    return [key for key, on in ONE_WAY.items() if vars(config).get(key) == on]


def _obeys_one_way(model: Any) -> bool:
    return any(reads_setting(model, key) for key in _one_way_keys(model.config))


def _reads_both_ways(config: Any) -> bool:
    """A decoder whose mask is switched off, as embedding models have it."""
    switch = getattr(config, "use_bidirectional_attention", None)
    return switch in (True, "all") or getattr(config, "is_causal", None) is False
