"""The tables of weights in which a graph looks up its tokens and positions."""

import operator
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from redkey_properties.frameworks import import_optional

_POSITIONS = re.compile(r"position_emb|pos_emb|embed_positions|wpe")
_PASSES_ON = ("Cast", "DequantizeLinear", "Identity", "Reshape")
_KEEPS_FIRST = (*_PASSES_ON, "CumSum", "Expand", "Range", "Squeeze", "Tile", "Unsqueeze")
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul}
_FIRST_OF_INPUT = {"position_ids": 0, "attention_mask": 1}
_DEEPEST = 16  # steps back from a lookup; RoBERTa's positions take 7


class Positions(NamedTuple):
    rows: int
    first: int | None  # the row that a text's first token reads, if the graph shows it


class Tables:
    def __init__(self, nodes: list[Any], weights: Mapping[str, Any]) -> None:
        self._makers = {node.output[0]: node for node in nodes if node.output}
        self._weights = weights
        # For each lookup in a matrix of weights: its name, and its indices'.
        lookups = (map(self._origin, node.input) for node in nodes if node.op_type == "Gather")
        self._lookups = [
            (table, index)
            for table, index in lookups
            if table in weights and len(weights[table].dims) == 2
        ]

    def rows_by_index(self) -> dict[str, int]:
        """For each value that is looked up, the size of its smallest table."""
        sizes = ((index, self._weights[table].dims[0]) for table, index in self._lookups)
        return dict(sorted(sizes, reverse=True))

    def names_by_index(self) -> dict[str, str]:
        return {index: table for table, index in self._lookups}

    def positions(self) -> Positions | None:
        if rows := self.rows_by_index().get("position_ids"):
            return Positions(rows, 0)
        named = (
            Positions(self._weights[table].dims[0], self._first(index))
            for table, index in self._lookups
            if _POSITIONS.search(table)
        )
        return min(named, key=lambda table: (table.rows, table.first is None), default=None)

    def _origin(self, name: str) -> str:
        while (node := self._makers.get(name)) and node.op_type in _PASSES_ON:
            name = node.input[0]
        return name

    def _first(self, name: str, depth: int = 0) -> int | None:
        """A value's first element, for a row with no padding and nothing cached."""
        if name in self._weights:
            return _first_stored(self._weights[name])
        if (node := self._makers.get(name)) is None or depth > _DEEPEST:
            return _FIRST_OF_INPUT.get(name)

        def of_input(index: int) -> int | None:
            return self._first(node.input[index], depth + 1)

        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            return _first_stored(node.attribute[0].t)
        if node.op_type == "Not":  # as in: this token is not padding
            return 1
        if self._is_cached_length(node):
            return 0
        if node.op_type in _KEEPS_FIRST:
            return of_input(0)
        if node.op_type == "Slice" and len(node.input) > 1 and of_input(1) == 0:
            return of_input(0)
        if combine := _ARITHMETIC.get(node.op_type):
            left, right = of_input(0), of_input(1)
            return None if left is None or right is None else int(combine(left, right))
        return None

    def _is_cached_length(self, node: Any) -> bool:
        """Whether it takes a size of a cache, which among positions can only be its length."""
        if node.op_type == "Gather":
            node = self._makers.get(node.input[0], node)
        return bool(node.op_type == "Shape" and node.input[0].startswith("past"))


def _first_stored(tensor: Any) -> int | None:
    if tensor.external_data or 0 in tensor.dims:
        return None
    value = import_optional("onnx", "onnx").numpy_helper.to_array(tensor).flat[0]
    return int(value) if float(value).is_integer() else None
