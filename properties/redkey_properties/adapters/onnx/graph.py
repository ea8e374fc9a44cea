"""What an ONNX file tells about its model, and how to run it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from redkey_properties.adapters.onnx.formats import formats_of
from redkey_properties.adapters.onnx.tables import Tables
from redkey_properties.frameworks import import_optional
from redkey_spec.errors import UsageError


class Slot(NamedTuple):
    """An input or an output. A size that is not fixed is None."""

    dtype: str
    shape: tuple[int | None, ...]


class FusedAttention(NamedTuple):
    """A GroupQueryAttention, onnxruntime's operator for a decoder's whole attention.

    It is told each row's length and not a mask, so padding must be on the right. After a cache,
    it takes several tokens at once only in a batch of one row.
    """

    pasts: tuple[str, ...]
    window: int  # -1 for none
    evicts: bool  # whether its cache is a buffer of the window's size, which never grows


class Graph:
    def __init__(self, path: Path) -> None:
        onnx, runtime = import_optional("onnx", "onnx"), import_optional("onnxruntime", "onnx")
        if not path.is_file():
            raise UsageError(f"There is no file {path}.")
        options = runtime.SessionOptions()
        options.log_severity_level = 4  # errors are raised as well
        # Idle threads would spin while outputs are compared.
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
        self.path, self._file = path, path.resolve()
        self.inputs = dict(map(_slot, self._session.get_inputs()))
        self.outputs = dict(map(_slot, self._session.get_outputs()))

        graphs = list(_with_branches(graph))
        nodes = [node for part in graphs for node in part.node]
        weights = {weight.name: weight for part in graphs for weight in part.initializer}
        type_name = onnx.TensorProto.DataType.Name
        self.formats = formats_of(
            nodes,
            {name: (type_name(w.data_type).lower(), tuple(w.dims)) for name, w in weights.items()},
        )
        tables = Tables(nodes, weights)
        self.rows_read_by = tables.rows_by_index()
        self._table_read_by = tables.names_by_index()
        self.positions = tables.positions()
        self.fused = [_fused(node) for node in nodes if node.op_type == "GroupQueryAttention"]

    @property
    def fused_window(self) -> int | None:
        """The widest window of the fused attentions, if each has one."""
        windows = [attention.window for attention in self.fused]
        return max(windows) if windows and min(windows) > 0 else None

    def table(self, index: str) -> NDArray[Any] | None:
        """The matrix in which an input is looked up, read anew since it may be large."""
        onnx, name = import_optional("onnx", "onnx"), self._table_read_by.get(index)
        graphs = _with_branches(onnx.load(self._file, load_external_data=False).graph)
        for weight in (w for part in graphs for w in part.initializer if w.name == name):
            stored = onnx.numpy_helper.to_array(weight, str(self._file.parent))
            # Unsigned bytes lie around a zero point, which is also their median.
            zero = np.median(stored) if stored.dtype == np.uint8 else 0
            return np.asarray(stored.astype(np.float32) - np.float32(zero))
        return None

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


def _fused(node: Any) -> FusedAttention:
    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    evicts = bool(numbers.get("sliding_window_cache"))
    return FusedAttention(tuple(node.input[3:5]), numbers.get("local_window_size", -1), evicts)
