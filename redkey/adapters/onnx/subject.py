"""An ONNX file as a subject. Its facts come from the graph, a config.json and declarations."""

import re
from inspect import Parameter, Signature
from os import PathLike
from os.path import abspath
from pathlib import Path
from typing import Any

from redkey.adapters.kinds import declared_kind
from redkey.adapters.onnx.model import OnnxModel
from redkey_impl.checkpoints.files import read_json
from redkey_spec.errors import UsageError
from redkey_spec.subjects.base import Call, Function, Implied
from redkey_spec.subjects.models import Decoder, Encoder, EncoderDecoder, Model

_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "n_ctx")
_RELATIVE_LENGTH = 512  # relative positions have no end; T5 was trained on this many
_SPECIAL = ("pad", "bos", "eos", "cls", "sep", "mask", "decoder_start")
_NUMBERS = (
    *("vocab_size", "type_vocab_size", "sliding_window", "attention_chunk_size", *_LENGTHS),
    *(f"{name}_token_id" for name in _SPECIAL),
)

Settings = dict[str, Any]


def from_onnx(path: str | PathLike[str], /, **declared: Any) -> Model:
    """`declared` takes `kind` and the subject's keywords, and overrides what the files say."""
    path = Path(path)
    model, settings = OnnxModel(path), _settings(path)
    kind = _kind(model, settings, declared.pop("kind", None))
    found = {"vocab_size": _vocab_size(model, settings), "max_length": _length(model, settings)}
    for keyword, value in found.items():
        if declared.setdefault(keyword, value) is None:
            raise _untold(model, keyword, "N")

    facts: dict[str, Any] = _functions(model, settings, kind.CALLS)
    facts |= _ids(model, settings, declared["vocab_size"])
    formats = model.graph.formats
    facts["precision"] = (formats | model.encoder.formats if model.encoder else formats).precision
    if kind is Decoder and model.roles.keys() >= {"keep", "positions"}:
        facts["padding"] = Implied("both")
    if settings.get("use_sliding_window", True):
        facts["window"] = _least(settings.get("sliding_window"))
    if _all_chunked(settings.get("layer_types")):
        facts["chunk"] = _least(settings.get("attention_chunk_size"))
    return kind(**facts | declared)


def _settings(path: Path) -> Settings:
    """The config.json beside the graph, or one folder up, as on the hub."""
    files = [folder / "config.json" for folder in Path(abspath(path)).parents[:2]]  # noqa: PTH100
    file = next(filter(Path.is_file, files), None)
    settings = read_json(file) if file else {}
    for key in _NUMBERS:
        value = settings.get(key)
        if isinstance(value, float) and value.is_integer():
            settings[key] = int(value)
        elif isinstance(value, float | str):
            raise UsageError(f"In {file}, {key} must be a whole number, not {value!r:.40}.")
    return settings


def _kind(model: OnnxModel, settings: Settings, declared: Any) -> type[Model]:
    """It is never inferred from what the graph computes: a leaky decoder is no encoder."""
    evident = EncoderDecoder if model.has_source else Decoder if model.presents else None
    if not declared:
        if kind := evident or _configured_kind(model, settings):
            return kind
        raise _untold(model, "kind", "encoder or kind=decoder")
    usual = {Decoder: "a decoder", EncoderDecoder: "an encoder-decoder", None: "one stack"}
    because = f"{model.graph.path} has the inputs of {usual[evident]}"
    return declared_kind(declared, [evident] if evident else [Encoder, Decoder], because)


def _configured_kind(model: OnnxModel, settings: Settings) -> type[Model] | None:
    classes, family = str(settings.get("architectures")), str(settings.get("model_type"))
    if settings.get("is_decoder") or re.search("CausalLM|LMHeadModel'", classes) or "gpt" in family:
        # An old T5 is a "WithLMHeadModel" too.
        return Encoder if settings.get("is_encoder_decoder") else Decoder
    # Of an encoder-decoder, only the encoder needs no second input.
    signs = settings.get("is_encoder_decoder"), "MaskedLM" in classes, "type_vocab_size" in settings
    if any(signs) or "bert" in family or ("segments" in model.roles and not settings):
        return Encoder
    return None


def _vocab_size(model: OnnxModel, settings: Settings) -> int | None:
    return _least(model.graph.rows_read_by(model.roles["ids"]), settings.get("vocab_size"))


def _length(model: OnnxModel, settings: Settings) -> int | None:
    rows = _least(*map(settings.get, _LENGTHS))
    if rows is None and "relative_attention_num_buckets" in settings:
        return _RELATIVE_LENGTH
    rows = rows or model.graph.position_rows
    # RoBERTa's line, whose pad id is 1, and BART keep two rows before position 0: 514, 1026.
    offset = settings.get("pad_token_id") == 1 and not settings.get("is_encoder_decoder")
    return rows - 2 if rows and (offset or rows % 8 == 2) else rows


def _ids(model: OnnxModel, settings: Settings, vocab_size: Any) -> dict[str, Any]:
    """A shrunken model's config.json often keeps ids that its vocabulary no longer has."""
    ids = {name: settings.get(f"{name}_token_id") for name in _SPECIAL}
    limit = _least(vocab_size) or 0
    ids = {name: token for name, token in ids.items() if type(token) is int and 0 <= token < limit}
    # Without a mask, a pad id would claim that the graph reads padding from the ids.
    masked = "keep" in model.roles or "source_keep" in model.roles
    return {
        "special_ids": sorted(set(ids.values())),
        "pad_id": ids.get("pad") if masked else None,
        "mask_id": ids.get("mask"),
    }


def _functions(model: OnnxModel, settings: Settings, calls: dict[str, Call]) -> dict[str, Function]:
    offered = set(model.roles)
    if 1 in (model.graph.rows_read_by("token_type_ids"), settings.get("type_vocab_size")):
        offered.discard("segments")  # RoBERTa has one, and can't be told of a second
    functions = {"forward": _signed(model.forward, calls["forward"], offered)}
    if model.presents:
        functions["step"] = _signed(model.step, calls["step"], offered)
    if model.encoder:
        masks = {"source_keep"} if "attention_mask" in model.encoder.inputs else set()
        functions["encode"] = _signed(model.encode, calls["encode"], masks)
    return functions


def _signed(function: Function, call: Call, offered: set[str]) -> Function:
    """The function, naming just those extra arguments for which the graph has an input."""
    kind = Parameter.POSITIONAL_OR_KEYWORD
    extras = [Parameter(name, kind, default=None) for name in call.offered if name in offered]
    signature = Signature([*(Parameter(name, kind) for name in call.given), *extras])

    def signed(*given: Any, **keywords: Any) -> Any:
        return function(**signature.bind(*given, **keywords).arguments)

    signed.__signature__ = signature  # type: ignore[attr-defined]
    return signed


def _all_chunked(layer_types: Any) -> bool:
    return isinstance(layer_types, list) and set(map(str, layer_types)) == {"chunked_attention"}


def _least(*values: Any) -> int | None:
    return min((value for value in values if type(value) is int and value > 0), default=None)


def _untold(model: OnnxModel, keyword: str, example: str) -> UsageError:
    return UsageError(
        f"Neither {model.graph.path} nor a config.json beside it tells the {keyword}. "
        f"Give it, as in --declare {keyword}={example}."
    )
