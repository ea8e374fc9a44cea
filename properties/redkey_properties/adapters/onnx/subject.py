"""An ONNX file as a subject. Its facts come from the graph, the files beside it and the user."""

from functools import partial
from inspect import Parameter, Signature
from os import PathLike
from pathlib import Path
from typing import Any

from redkey_properties.adapters.onnx.kind import kind_of
from redkey_properties.adapters.onnx.length import length_of
from redkey_properties.adapters.onnx.model import POOLER, OnnxModel
from redkey_properties.adapters.onnx.reach import reach_of
from redkey_properties.adapters.onnx.settings import (
    SPECIAL,
    Settings,
    file_beside,
    head_size,
    least,
    settings_beside,
)
from redkey_properties.adapters.tokenizer_json import from_tokenizer_json
from redkey_properties.adapters.vocabulary import valid_ids
from redkey_properties.subjects.base import Call, Function, Implied
from redkey_properties.subjects.models import Decoder, Model, Pooled, Writer
from redkey_properties.subjects.text import Tokenizer
from redkey_spec.configs.edges import edges_in
from redkey_spec.errors import UsageError


def from_onnx(path: str | PathLike[str], /, **declared: Any) -> Model:
    """`declared` takes `kind` and the subject's keywords, and overrides what the files say."""
    path = Path(path)
    settings = settings_beside(path)
    model = OnnxModel(path, head_size(settings))
    named = declared.pop("kind", None)
    is_pooled = model.answer and (not model.output or str(named).lower() == "pooled")
    if not (kind := Pooled if is_pooled else kind_of(model, settings, named)):
        raise _untold(model, "kind", "encoder or kind=decoder")
    for keyword, read in (("vocab_size", _vocab_size), ("max_length", length_of)):
        if keyword not in declared:
            declared[keyword] = read(model, settings)
        if declared[keyword] is None:
            raise _untold(model, keyword, "N")

    if model.answer and model.has_source:
        raise UsageError(f"{path} has two stacks and one answer. Check it as a `TextModel`.")
    facts: dict[str, Any] = _functions(model, settings, kind)
    facts |= _ids(model, settings, declared["vocab_size"])
    formats = model.graph.formats
    facts["precision"] = (formats | model.encoder.formats if model.encoder else formats).precision
    facts["token_table"] = partial(model.graph.table, model.roles["ids"])
    facts |= reach_of(model.graph, settings, kind) | {"edges": edges_in(settings)}
    if model.graph.fused and model.presents:
        facts["batched_chunks"] = False
    if kind is Decoder and model.roles.keys() >= {"keep", "positions"} and not model.graph.fused:
        facts["padding"] = Implied("both")
    facts["companions"] = {Tokenizer: partial(_tokenizer_beside, path, issubclass(kind, Writer))}
    if model.answer and not is_pooled:
        shared = {
            key: declared[key] for key in declared.keys() & Pooled.__dataclass_fields__.keys()
        }
        facts["companions"][Pooled] = partial(
            from_onnx, path, kind="pooled", **shared | {"name": f"{path} pooled"}
        )
    return kind(**facts | declared)


def _tokenizer_beside(path: Path, decodes: bool) -> Tokenizer | None:
    file = file_beside(path, "tokenizer.json")
    return from_tokenizer_json(file, decodes) if file else None


def _vocab_size(model: OnnxModel, settings: Settings) -> int | None:
    return least(model.graph.rows_read_by.get(model.roles["ids"]), settings.get("vocab_size"))


def _ids(model: OnnxModel, settings: Settings, vocab_size: Any) -> dict[str, Any]:
    limit = least(vocab_size) or 0
    ids = {name: valid_ids([settings.get(f"{name}_token_id")], limit) for name in SPECIAL}
    # Without a mask, a pad id would claim that the graph reads padding from the ids.
    masked = "keep" in model.roles or "source_keep" in model.roles
    return {
        "special_ids": sorted({token for tokens in ids.values() for token in tokens}),
        "pad_id": min(ids["pad"], default=None) if masked else None,
        "mask_id": min(ids["mask"], default=None),
    }


def _functions(model: OnnxModel, settings: Settings, kind: type[Model]) -> dict[str, Function]:
    offered, calls = set(model.roles), kind.CALLS
    if 1 in (model.graph.rows_read_by.get("token_type_ids"), settings.get("type_vocab_size")):
        offered.discard("segments")  # RoBERTa has one, and can't be told of a second
    if any(attention.evicts for attention in model.graph.fused):
        offered.discard("keep")  # onnxruntime refuses padding there
    if kind is Pooled:
        return {"forward": _signed(model.pooled, calls["forward"], offered)}
    functions = {"forward": _signed(model.forward, calls["forward"], offered)}
    if POOLER in model.graph.outputs and not model.has_source:
        functions["task_head"] = _signed(model.pooler, calls["task_head"], offered)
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

    vars(signed)["__signature__"] = signature
    return signed


def _untold(model: OnnxModel, keyword: str, example: str) -> UsageError:
    return UsageError(
        f"Neither {model.graph.path} nor a config.json beside it tells the {keyword}. "
        f"Give it, as in --declare {keyword}={example}."
    )
