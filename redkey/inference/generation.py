"""How a checkpoint asks to write, with the meaning that transformers gives each key."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import GenericAlias
from typing import Annotated, Any, Literal

import msgspec

from redkey_properties.adapters.hub import Checkpoint
from redkey_properties.subjects.sampler import Sampler
from redkey_spec.configs.config import Config
from redkey_spec.configs.config_json import with_generation_ids
from redkey_spec.errors import UsageError

USUAL_COUNT = 32  # of new tokens, if neither the user nor the checkpoint gives one
_USUAL_TOP_K = 50  # transformers' own, for a checkpoint that samples and names none
_MOST_BEAMS = 256
SAMPLING = ("temperature", "top_k", "top_p", "min_p")

# What the reference lacks, each with the value at which it has no effect.
LACKING: dict[str, object] = {
    "num_return_sequences": 1,
    "num_beam_groups": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "max_time": None,
    "guidance_scale": 1,
    "token_healing": False,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": [],
    "force_words_ids": [],
    "forced_decoder_ids": [],
}
LACKING_IN_SAMPLING = {"typical_p": 1, "top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}


@dataclass(frozen=True)
class Wishes:
    """What the user says about writing. It overrules the checkpoint."""

    count: int | None = None  # the most tokens to write
    sampling: Mapping[str, Any] = field(default_factory=dict)  # those of SAMPLING that are given
    seed: int = 0
    plain: bool = False  # leave out the checkpoint's settings, but for its start and end tokens


@dataclass(frozen=True)
class Generation:
    """Lengths count the prompt, or an encoder-decoder's start token. The names are the keys'."""

    max_length: int
    min_length: int = 0
    sampling: Mapping[str, Any] | None = None
    num_beams: int = 1
    length_penalty: float = 1
    early_stopping: bool | str = False
    renormalize_logits: bool = False
    repetition_penalty: float = 1
    no_repeat_ngram_size: int = 0
    bad_words_ids: list[list[int]] = field(default_factory=list)
    suppress_tokens: list[int] = field(default_factory=list)
    begin_suppress_tokens: list[int] = field(default_factory=list)
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | list[int] | None = None


def kinds(vocab_size: int) -> dict[str, Any]:
    """The keys that are honoured beside SAMPLING, and the type of each."""

    def within(kind: Any, **bounds: Any) -> Any:
        return Annotated[kind, msgspec.Meta(**bounds)]

    token = within(int, ge=0, lt=vocab_size)
    tokens = GenericAlias(list, token)
    return {
        **dict.fromkeys(["do_sample", "renormalize_logits"], bool),
        **dict.fromkeys(["max_length", "max_new_tokens"], within(int, ge=1)),
        **dict.fromkeys(["min_length", "min_new_tokens"], within(int, ge=0)),
        **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens"], tokens),
        "no_repeat_ngram_size": within(int, ge=0),
        "num_beams": within(int, ge=1, le=_MOST_BEAMS),
        "length_penalty": within(float, gt=-50, lt=50),
        "repetition_penalty": within(float, gt=0, lt=50),
        "early_stopping": bool | Literal["never"],
        "bad_words_ids": GenericAlias(list, within(tokens, min_length=1)),
        "forced_bos_token_id": token,
        "forced_eos_token_id": token | tokens,
    }


def with_own_ids(checkpoint: Checkpoint, config: Config) -> Config:
    """With the ids of generation_config.json, which overrule those of config.json."""
    own = checkpoint.settings("generation_config.json")
    if own.get("decoder_start_token_id") is None and len(config.stacks) == 2:
        own |= {"decoder_start_token_id": own.get("bos_token_id")}
    return with_generation_ids(config, own)


def read_generation(
    checkpoint: Checkpoint, config: Config, prompt_length: int, wishes: Wishes
) -> Generation:
    name = "generation_config.json" if checkpoint.find("generation_config.json") else "config.json"
    stated = {} if wishes.plain else checkpoint.settings(name)
    stated = {key: value for key, value in stated.items() if value is not None}
    asked = {}
    for key, kind in kinds(config.vocab_size).items():
        if key in stated:
            try:
                asked[key] = msgspec.convert(stated[key], kind)
            except msgspec.ValidationError as error:
                raise _refusal(checkpoint, stated, [key], f"can't be ({error})") from None

    sampling = _sampling(checkpoint, stated, wishes)
    lacking = LACKING | (LACKING_IN_SAMPLING if sampling else {})
    unmet = [key for key, idle in lacking.items() if stated.get(key, idle) != idle]
    if stated.get("cache_implementation") == "quantized":
        unmet.append("cache_implementation")
    if wishes.sampling:
        asked["num_beams"] = 1
    if asked.pop("do_sample", False) and asked.get("num_beams", 1) > 1:
        unmet += ["do_sample", "num_beams"]
    if unmet:
        raise _refusal(checkpoint, stated, unmet, "the reference does not have")

    stated_count = asked.pop("max_new_tokens", None)
    if count := wishes.count or stated_count:
        asked["max_length"] = prompt_length + count
    if asked.setdefault("max_length", prompt_length + USUAL_COUNT) <= prompt_length:
        raise _refusal(checkpoint, stated, ["max_length"], "the text fills. Give --tokens")
    if config.layout.positions == "table":  # the last token is written, but never read
        asked["max_length"] = min(asked["max_length"], config.max_length + 1)
    if "min_new_tokens" in asked:
        asked["min_length"] = prompt_length + asked.pop("min_new_tokens")
    return Generation(sampling=sampling, **asked)


def _sampling(
    checkpoint: Checkpoint, stated: dict[str, Any], wishes: Wishes
) -> dict[str, Any] | None:
    """The sampler's keywords, if tokens are drawn."""
    if not (stated.get("do_sample") or wishes.sampling):
        return None
    usual = {"top_k": _USUAL_TOP_K} if stated.get("do_sample") else {}
    own: dict[str, Any] = usual | {key: stated[key] for key in SAMPLING if key in stated}
    own = {key: value for key, value in own.items() if key not in wishes.sampling}
    if own.get("top_k") == 0:  # which turns it off
        del own["top_k"]
    try:
        Sampler(lambda logits: logits, **own)  # refuses a setting that is out of range
    except UsageError as error:
        raise UsageError(f"{checkpoint} asks to sample in a way that can't be: {error}") from None
    Sampler(lambda logits: logits, **wishes.sampling)
    settings = own | {**wishes.sampling}
    return None if settings.get("temperature") == 0 else {"temperature": 1.0} | settings


def _refusal(
    checkpoint: Checkpoint, stated: dict[str, Any], keys: list[str], why: str
) -> UsageError:
    settings = " and ".join(f"{key}={stated[key]!r:.40}" for key in keys)
    return UsageError(
        f"{checkpoint} asks to write with {settings}, which {why}. "
        "--plain writes without any of its settings."
    )
