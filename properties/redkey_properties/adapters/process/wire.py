"""The messages of docs/protocol.md: one line of JSON, and then the bytes of its tensors."""

import json
import math
from collections.abc import Callable
from os import PathLike, fspath
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

VERSION = 1
LONGEST_LINE = 2**24
DEEPEST = 16  # for the nesting of a line, and for the dimensions of a tensor
MOST_BYTES = 2**32

_PLAIN = ("bool", "uint8", "int32", "uint32", "int64", "float16", "float32", "float64")
# NumPy has no bfloat16. It is the upper half of a float32, and is read as those bits.
DTYPES = {name: np.dtype(name).newbyteorder("<") for name in _PLAIN} | {"bfloat16": np.dtype("<u2")}

Message = dict[str, Any]
Revive = Callable[[Message], Any]


class Garbled(Exception):
    """What was read is no message. The text completes "The program printed ..."."""


def encode(message: Message) -> bytes:
    payload = bytearray()

    def plain(value: Any) -> Any:
        if isinstance(value, PathLike):
            return fspath(value)
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"A {type(value).__name__} can't be sent to a program.")
        payload.extend(bytes(-len(payload) % 8))  # aligned, so that a reader needs no copy
        tensor = {"dtype": value.dtype.name, "shape": value.shape, "offset": len(payload)}
        payload.extend(value.astype(DTYPES[value.dtype.name], copy=False).tobytes())
        return tensor

    # "bytes" is known only once the rest is written, and so goes before the closing brace.
    start = json.dumps(message, default=plain).removesuffix("}") + (", " if message else "")
    return f'{start}"bytes": {len(payload)}}}\n'.encode() + payload


def read(stream: IO[bytes], revive: Revive = dict) -> Message:
    """The next message, or EOFError. `revive` may replace each inner object that is no tensor."""
    message = _parse(stream.readline(LONGEST_LINE + 1))
    size = message.pop("bytes", 0)
    if not _is_count(size) or size > MOST_BYTES:
        raise Garbled(f'"bytes": {size!r:.40}, which must be from 0 to {MOST_BYTES:,}')
    payload = stream.read(size)
    if len(payload) < size:
        raise EOFError
    unclaimed = size

    def decode(value: Any, depth: int) -> Any:
        nonlocal unclaimed
        if not isinstance(value, dict | list):
            return value
        if depth > DEEPEST:
            raise _too_deep()
        if isinstance(value, list):
            return [decode(item, depth + 1) for item in value]
        if "dtype" not in value:
            return revive({key: decode(item, depth + 1) for key, item in value.items()})
        tensor = _view(value, payload)
        unclaimed -= tensor.nbytes
        if unclaimed < 0:
            raise Garbled(f"tensors that overlap: together they take more than {size:,} bytes")
        if value["dtype"] == "bfloat16":
            return np.asarray(tensor.astype(np.uint32) << 16).view(np.float32)
        return tensor

    return {key: decode(item, 2) for key, item in message.items()}


def _parse(line: bytes) -> Message:
    if not line:
        raise EOFError
    if len(line) > LONGEST_LINE:
        raise Garbled(f"a line of more than {LONGEST_LINE:,} bytes (send large arrays as tensors)")
    try:
        message = json.loads(line)
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        message = None
    if not isinstance(message, dict):
        text = line[:100].decode(errors="replace").rstrip("\r\n")
        raise Garbled(f"{text!r}, which is no JSON object (logs belong on stderr)")
    return message


def _view(tensor: Message, payload: bytes) -> NDArray[Any]:
    name, shape, offset = tensor["dtype"], tensor.get("shape"), tensor.get("offset", 0)
    if not isinstance(name, str) or name not in DTYPES:
        raise Garbled(f"the dtype {name!r:.40}, which is none of {', '.join(DTYPES)}")
    if not isinstance(shape, list) or len(shape) > DEEPEST or not all(map(_is_count, shape)):
        raise Garbled(f"the shape {shape!r:.60}, which is no list of up to {DEEPEST} sizes")
    count = math.prod(shape)
    if not _is_count(offset) or offset + count * DTYPES[name].itemsize > len(payload):
        raise Garbled(
            f"a tensor of {name} {shape!r:.60} at offset {offset!r:.40}, "
            f'which does not fit in "bytes": {len(payload)}'
        )
    if not count and math.prod(filter(None, shape)) > LONGEST_LINE:  # its rows still cost time
        raise Garbled(f"an empty tensor with more than {LONGEST_LINE:,} rows")
    return np.frombuffer(payload, DTYPES[name], count, offset).reshape(shape)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _too_deep() -> Garbled:
    return Garbled(f"JSON that nests more than {DEEPEST} levels deep")
