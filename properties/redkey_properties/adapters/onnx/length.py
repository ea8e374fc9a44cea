"""The longest row that a graph is meant to take."""

import numpy as np

from redkey_properties.adapters.onnx.families import DECODERS, ENCODERS, ROBERTAS
from redkey_properties.adapters.onnx.model import OnnxModel
from redkey_properties.adapters.onnx.settings import LENGTHS, Settings, least

# Relative positions and ALiBi have no end. T5 and BLOOM were trained on rows this long.
_T5_LENGTH, _BLOOM_LENGTH = 512, 2048
_USUAL_PAD = 1  # RoBERTa's default, and MPNet's whatever its config.json says


def length_of(model: OnnxModel, settings: Settings) -> int | None:
    """A stated length is not cut to fit the graph: one that fails at it must be reported."""
    if stated := least(*map(settings.get, LENGTHS)):
        return stated - _reserved_rows(model, settings, stated)
    if "relative_attention_num_buckets" in settings:
        return _T5_LENGTH
    if settings.get("model_type") == "bloom":
        return _BLOOM_LENGTH
    if not (table := model.graph.positions):
        return None
    if table.first is None:
        return table.rows if _takes(model, table.rows) else None
    return table.rows - table.first


def _reserved_rows(model: OnnxModel, settings: Settings, stated: int) -> int:
    """RoBERTa's line states the rows of its table, though positions start after the pad id's."""
    family, pad = str(settings.get("model_type")), settings.get("pad_token_id")
    after_pad = 1 + (pad if type(pad) is int and family != "mpnet" else _USUAL_PAD)
    if family == "esm" and settings.get("position_embedding_type") == "rotary":
        return 0  # it has no table
    if family in ROBERTAS:
        return after_pad
    if family in ENCODERS | DECODERS:
        return 0
    # Any other family is of that line if its graph is.
    return after_pad if model.graph.positions == (stated, after_pad) else 0


def _takes(model: OnnxModel, length: int) -> bool:
    ids = np.zeros((1, length), int)
    try:
        run = model.pooled if model.answer else model.forward
        run(**{"source": ids, "target": ids} if model.has_source else {"ids": ids})
    except Exception:  # onnxruntime's share no base class
        return False
    return True
