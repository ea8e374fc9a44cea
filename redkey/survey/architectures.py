"""The architectures of the installed transformers, each as tiny subjects."""

from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from redkey.adapters.hf.subject import ONE_WAY, classes_of
from redkey.adapters.hf.tiny import gist, outline, tiny_subject
from redkey_spec.errors import UsageError, import_optional, suggest
from redkey_spec.subjects.models import Model

_AUTOS = {
    "seq2seq": "AutoModelForSeq2SeqLM",
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
}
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


class Unreached(Exception):
    """No tiny model of this architecture could be built that runs on text alone."""


def architectures(patterns: list[str]) -> list[str]:
    """Names such as causal/llama. A pattern matches the whole name, or either half."""
    names = [
        f"{head}/{model_type}"
        for head, auto in _AUTOS.items()
        for model_type, class_name in classes_of(auto).items()
        # BART's masked model is its sequence-to-sequence one, under a second name.
        if head == "seq2seq" or class_name not in classes_of(_AUTOS["seq2seq"]).values()
    ]

    def matching(pattern: str) -> list[str]:
        found = [n for n in names if any(fnmatchcase(part, pattern) for part in (n, *n.split("/")))]
        if not found:
            near = get_close_matches(pattern, {*names, *(n.partition("/")[2] for n in names)}, n=1)
            advice = suggest(pattern, near or _AUTOS)
            raise UsageError(f"No architecture matches {pattern!r}. {advice}")
        return found

    return sorted({name for pattern in patterns or ["*"] for name in matching(pattern)})


def subjects(architecture: str) -> list[Model]:
    """One for eager attention, and one for sdpa if the architecture has it."""
    transformers = import_optional("transformers", "hf")
    head, model_type = architecture.split("/")
    build = getattr(transformers, _AUTOS[head]).from_config
    configure = partial(_configuration, model_type, causal=head == "causal")
    try:
        has_sdpa = getattr(transformers, classes_of(_AUTOS[head])[model_type])._supports_sdpa
        ways = ("eager", "sdpa") if has_sdpa else ("eager",)
        builds = {way: partial(build, attn_implementation=way) for way in ways}
        return [tiny_subject(builds[way], configure(), f"{architecture}/{way}") for way in builds]
    except Exception as error:  # each architecture refuses in its own way
        reason = f"No tiny copy runs on text alone ({gist(error)})"
    try:
        outline(build, configure())
    except Exception as error:
        reason = f"Its default configuration does not build ({gist(error)})"
    raise Unreached(reason)


def _configuration(model_type: str, causal: bool) -> Any:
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
