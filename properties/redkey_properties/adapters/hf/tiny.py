"""A tiny model of a transformers architecture, built from its configuration alone."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from textwrap import shorten
from typing import Any

from redkey_properties import frameworks
from redkey_properties.adapters.hf.kind import ONE_WAY
from redkey_properties.adapters.hf.shrink import LENGTH, shrunk
from redkey_properties.adapters.hf.subject import from_transformers
from redkey_properties.frameworks import import_optional
from redkey_properties.reference.models import usual_ending
from redkey_properties.subjects.models import Model, Writer
from redkey_spec.configs.edges import TOP_KEYS, edges_in
from redkey_spec.errors import UsageError

Build = Callable[[Any], Any]  # from a configuration to a model

LARGEST = 20_000_000  # parameters; more means that some size escaped the rules
_FAINT = 0.025  # the usual initial deviation is 0.02; a larger one was chosen on purpose
# What a default configuration may leave for the checkpoint to say, though the model needs it.
_BLANKS = {
    "vocab_size": 1000,
    "pad_token_id": 0,
    "default_language": "en_XX",
    "hash_seed": 0,
    "attn_layer_indices": [1],
    "head_dim": 64,
    "num_key_value_heads": 2,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}


def default_config(model_type: str, causal: bool) -> Any:
    """The architecture's defaults, completed."""
    config = import_optional("transformers", "hf").AutoConfig.for_model(model_type)
    for part in (config, config.get_text_config()):
        own = vars(part)
        own |= {key: value for key, value in _BLANKS.items() if own.get(key, value) is None}
        own |= {key: value for key, value in ONE_WAY.items() if causal and key in own}
    starts = (getattr(config, key, None) for key in ("decoder_start_token_id", "bos_token_id"))
    if config.is_encoder_decoder and set(starts) == {None}:
        config.decoder_start_token_id = 5  # not the pad id, which some would hide
    return config


def from_config(builder: Any, **options: Any) -> Build:
    """`builder` is an auto class, or a model's own."""
    return partial(getattr(builder, "from_config", None) or builder._from_config, **options)


def outline(build: Build, config: Any) -> Any:
    """The model with the shapes of its weights, none of which is allocated."""
    with import_optional("torch", "hf").device("meta"):
        return build(deepcopy(config))


def tiny_config(build: Build, config: Any, real_lengths: bool = False) -> Any:
    config = shrunk(config, real_lengths=real_lengths)
    if (size := outline(build, config).num_parameters()) > LARGEST:
        raise UsageError(f"Shrunk as far as the rules go, it still has {size:,} parameters.")
    return config


def tiny_subject(
    build: Build, config: Any, name: str, device: Any = "cpu", **declared: Any
) -> Model:
    """At its real lengths. Where it has windows or chunks, a copy with short ones stands in."""
    subject = _built(build, tiny_config(build, config, real_lengths=True), name, device, declared)
    # A narrow indexer's scores tie exactly, and ties fall by the row's length.
    longest = min([subject.max_length, *edges_in(config.to_dict(), TOP_KEYS)])
    subject = replace(subject, max_length=longest)
    if not subject.all_edges:
        return subject
    short = _with_short_lengths(build, config, device, declared)
    return subject.with_copies(lambda: [short])


def with_narrow_copies(subject: Model, build: Build, config: Any, **declared: Any) -> Model:
    """Its structure does not depend on its width, so narrow copies stand in for most claims."""

    def copies() -> list[Model]:
        if edges_in(config.to_dict(), TOP_KEYS):  # which no copy crosses
            return []
        try:
            built = partial(tiny_subject, build, config, "a narrow copy", **declared)
            narrow = built()
            if isinstance(narrow, Writer) and narrow.generate and narrow.eos_id is not None:
                narrow = built(eos_id=usual_ending(narrow))
        except Exception:  # each architecture refuses its sizes in its own way
            return []
        return [*narrow.stand_ins, narrow]

    return subject.with_copies(cache(copies))


def _with_short_lengths(build: Build, config: Any, device: Any, declared: dict[str, Any]) -> Model:
    name = "a copy with short windows"
    short = _built(build, tiny_config(build, config), name, device, declared)
    return replace(short, max_length=min(short.max_length, LENGTH))


def _built(build: Build, config: Any, name: str, device: Any, declared: dict[str, Any]) -> Model:
    """The same configuration always gives the same weights."""
    with frameworks.seeded(0), frameworks.no_gradients():
        model = build(config).float().eval()
        for module in model.modules():
            for weight in module.parameters(recurse=False):
                if weight.requires_grad and weight.numel():  # not a fixed table, such as sinusoids
                    design(module, weight)
        subject = from_transformers(model.to(device), name=name, **declared)
        # Sizes that no longer fit each other must raise here, not pass for a fault later.
        ids = import_optional("torch", "hf").arange(10, 18, device=device)[None]
        subject.forward(*[ids] * len(subject.CALLS["forward"].given))
    return subject


def gist(error: Exception) -> str:
    """One of transformers' errors, which can fill a screen, on one line."""
    return shorten(f"{type(error).__name__}: {error}", 250, placeholder=" ...")


def design(module: Any, weight: Any) -> None:
    """Redraw what would bury a fault: matrices near 0, biases of 0, and gains of 1."""
    faint = not weight.square().mean().sqrt() > _FAINT
    if faint and hasattr(module, "num_embeddings"):
        weight.normal_(0, 0.3)
    elif faint and weight.dim() > 1:
        fan_in = weight[0].numel() if hasattr(module, "kernel_size") else weight.shape[-1]
        weight.normal_(0, fan_in**-0.5)
    elif faint:
        weight.normal_(0, 0.2)
    elif weight.min() == weight.max():
        weight *= weight.clone().uniform_(0.5, 1.5)
