"""The number formats that a graph computes in. Its outputs can't tell: most are float32."""

import re
from collections.abc import Mapping
from functools import reduce
from math import prod
from operator import or_
from typing import Any

from redkey_properties.adapters.formats import Formats

_QUANTISED = re.compile(r"[Qq]uantize|Integer|^Q[A-Z]")
_READS_BLOCKS = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "QMoE")
_HALVES = {"float16", "bfloat16"}
# What MatMulNBits may round its activations to, by its accuracy_level.
_ACCURACY_LEVELS = {2: "float16", 3: "bfloat16", 4: "int8"}


def formats_of(nodes: list[Any], weights: Mapping[str, tuple[str, tuple[Any, ...]]]) -> Formats:
    """`weights` has each weight's type and shape."""
    large = {dtype for dtype, shape in weights.values() if prod(filter(None, shape)) > 1}
    halves = Formats(activations=frozenset(large & _HALVES))
    return reduce(or_, (_of_node(node, weights) for node in nodes), halves)


def _of_node(node: Any, weights: Mapping[str, tuple[str, tuple[Any, ...]]]) -> Formats:
    if node.op_type in _READS_BLOCKS:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        rounded = _ACCURACY_LEVELS.get(numbers.get("accuracy_level", 0))
        bits = numbers.get("bits") or numbers.get("expert_weight_bits", 4)
        return Formats(frozenset([bits]), frozenset([rounded] if rounded else []))
    if node.op_type == "DequantizeLinear" and node.input[0] in weights:
        dtype, _ = weights[node.input[0]]
        bits = int(re.findall(r"\d+", dtype)[0])  # as in uint4 and float8e4m3fn
        return Formats(frozenset([bits]))
    return Formats(shared_scales=bool(_QUANTISED.search(node.op_type)))
