"""What an ONNX file tells about its model, and how to run it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from redkey.adapters.onnx.formats import formats_of
from redkey_spec.errors import UsageError, import_optional

_POSITIONS = re.compile(r"position_emb|pos_emb|embed_positions|wpe")
_PASSES_ON = ("Cast", "DequantizeLinear", "Identity", "Reshape")


class Slot(NamedTuple):
    """An input or an output. A size that is not fixed is None."""

    dtype: str
    shape: tuple[int | None, ...]


class Graph:
    def __init__(self, path: Path) -> None:
        onnx, runtime = import_optional("onnx", "onnx"), import_optional("onnxruntime", "onnx")
        if not path.is_file():
            raise UsageError(f"There is no file {path}.")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # errors are raised as well
        # Idle threads would spin while the probes compare outputs.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # Or else quantised weights would be fused with their product, into one that takes int8.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        try:
            self._session = runtime.InferenceSession(path, options, ["CPUExecutionProvider"])
            graph = onnx.load(path, load_external_data=False).graph
        except Exception as error:  # theirs share no base class
            cause = " ".join(str(error).split())
            raise UsageError(
                f"onnxruntime can't load {path} ({cause:.400}). Export or download it again, "
                "with any file of external data beside it."
            ) from None
        self.path = path
        self.inputs = dict(map(_slot, self._session.get_inputs()))
        self.outputs = dict(map(_slot, self._session.get_outputs()))

        graphs = list(_with_branches(graph))
        nodes = [node for part in graphs for node in part.node]
        weights = {
            weight.name: Slot(
                onnx.TensorProto.DataType.Name(weight.data_type).lower(), tuple(weight.dims)
            )
            for part in graphs
            for weight in part.initializer
        }
        self.formats = formats_of(nodes, weights)
        self._tables = _tables(nodes, weights)

    def rows_read_by(self, name: str) -> int | None:
        """The size of the table in which this input is looked up."""
        return min((rows for _, index, rows in self._tables if index == name), default=None)

    @property
    def position_rows(self) -> int | None:
        named = (rows for table, _, rows in self._tables if _POSITIONS.search(table))
        return self.rows_read_by("position_ids") or min(named, default=None)

    def run(self, outputs: list[str], offers: Mapping[str, ArrayLike]) -> list[NDArray[Any]]:
        """Feed each input its offer, in the type that it takes."""
        feed = {name: np.asarray(offers[name], slot.dtype) for name, slot in self.inputs.items()}
        return list(self._session.run(outputs, feed))


def _slot(value: Any) -> tuple[str, Slot]:
    dtype = value.type.removeprefix("tensor(").removesuffix(")")
    shape = tuple(size if isinstance(size, int) else None for size in value.shape)
    return value.name, Slot({"float": "float32", "double": "float64"}.get(dtype, dtype), shape)


def _with_branches(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _with_branches(attribute.g)


def _tables(nodes: list[Any], weights: Mapping[str, Slot]) -> list[tuple[str, str, int]]:
    """For each lookup in a matrix of weights: its name, the indices' name, and its rows."""
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type in _PASSES_ON}

    def origin(name: str) -> str:
        return origin(sources[name]) if name in sources else name

    lookups = (map(origin, node.input) for node in nodes if node.op_type == "Gather")
    return [
        (table, index, weights[table].shape[0] or 0)
        for table, index in lookups
        if table in weights and len(weights[table].shape) == 2
    ]
