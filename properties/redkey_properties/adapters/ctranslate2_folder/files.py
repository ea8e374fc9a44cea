"""What a CTranslate2 folder tells about its model. The library can write model.bin, not list it."""

import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from redkey_spec.errors import UsageError

_DTYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")  # by their number
_FIRST_VERSION = 4  # before it, a variable's type was not written down
_AGAIN = "Convert or download the model again."


class Variable(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    value: int | None  # of a setting that is one whole number


def read_model(path: Path) -> tuple[str, dict[str, Variable]]:
    """The name of its specification, such as TransformerSpec, and its variables by name."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    try:
        with path.open("rb") as file:
            if (version := _number(file, "I")) < _FIRST_VERSION:
                raise ValueError(f"its format is {version}")
            specification, _revision = _text(file), _number(file, "I")
            variables = dict(_variables(file))
            aliases = [(_text(file), _text(file)) for _ in range(_number(file, "I"))]
            return specification, variables | {alias: variables[name] for alias, name in aliases}
    except (struct.error, ValueError, LookupError, OSError) as error:
        raise UsageError(
            f"{path} is damaged, or is not CTranslate2's ({error!s:.200}). {_AGAIN}"
        ) from None


def read_vocabulary(folder: Path, *names: str) -> list[str]:
    """The first of these that the folder has. Older converters wrote a token on each line."""
    paths = [folder / f"{name}.{suffix}" for name in names for suffix in ("json", "txt")]
    if not (path := next(filter(Path.is_file, paths), None)):
        raise UsageError(f"{folder} has no {paths[0].name}. {_AGAIN}")
    try:
        text = path.read_bytes().decode()
        tokens = json.loads(text) if path.suffix == ".json" else text.removesuffix("\n").split("\n")
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error!s:.200}). {_AGAIN}") from None
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise UsageError(f"{path} is not a list of tokens. {_AGAIN}")
    return tokens


def _variables(file: BinaryIO) -> Iterator[tuple[str, Variable]]:
    for _ in range(_number(file, "I")):
        name = _text(file)
        shape = tuple(_number(file, "I") for _ in range(_number(file, "B")))
        dtype, size = _DTYPES[_number(file, "B")], _number(file, "I")
        if shape or not dtype.startswith("int"):
            file.seek(size, os.SEEK_CUR)
            yield name, Variable(dtype, shape, None)
        else:
            yield name, Variable(dtype, shape, np.frombuffer(file.read(size), dtype).item())


def _number(file: BinaryIO, code: str) -> int:
    return int(struct.unpack(code, file.read(struct.calcsize(code)))[0])


def _text(file: BinaryIO) -> str:
    return file.read(_number(file, "H")).removesuffix(b"\0").decode()
