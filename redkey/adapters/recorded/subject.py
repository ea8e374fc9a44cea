"""A file or a folder of batches, as subjects."""

import json
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from redkey.adapters.recorded import arrow, json_rows, npz
from redkey.adapters.recorded.values import Columns
from redkey_properties.probes.data.batches.columns import grouped
from redkey_spec.errors import UsageError
from redkey_spec.subjects.batches import Batches

_READERS: dict[str, Callable[[Path], Iterator[Columns]]] = {
    ".jsonl": json_rows.read_lines,
    ".ndjson": json_rows.read_lines,
    ".json": json_rows.read_lines_or_array,
    ".npz": npz.read,
    ".parquet": arrow.read_parquet,
    ".arrow": arrow.read_arrow,
    ".feather": arrow.read_arrow,
}
SUFFIXES = (*_READERS, ".jsonl.gz", ".ndjson.gz", ".json.gz")
_SPLITS, _STATE = "dataset_dict.json", "state.json"  # as `save_to_disk` writes them


def is_recording(path: Path) -> bool:
    if path.is_dir():
        return (path / _SPLITS).is_file() or (path / _STATE).is_file() or bool(_shards(path))
    return path.name.lower().endswith(SUFFIXES)


def recorded_batches(path: str | PathLike[str], **facts: Any) -> Batches:
    """A file or a folder as a subject. `facts` are keywords of `Batches`."""
    path = Path(path)
    if splits := _splits(path):
        raise UsageError(f"{path} has the splits {', '.join(splits)}. Name one: {path / splits[0]}")
    if not is_recording(path):
        raise UsageError(
            f"Can't tell how to read {path}. Batches are read from {', '.join(SUFFIXES)}, or from "
            "a folder that `save_to_disk` wrote."
        )
    recording = _Recording(path)
    if next(iter(recording), None) is None:
        raise UsageError(f"{path} holds no batch.")
    facts.setdefault("name", path.resolve().name if path.is_dir() else path.name)
    return Batches(recording, **facts)


def every_split(path: Path, **facts: Any) -> list[Batches]:
    if splits := _splits(path):
        name = facts.pop("name", path.resolve().name)
        return [recorded_batches(path / split, name=f"{name}/{split}", **facts) for split in splits]
    return [recorded_batches(path, **facts)]


def _listed(file: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(file.read_bytes())[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"Can't read the {key} in {file}: {error}") from None


def _splits(path: Path) -> list[str]:
    return list(map(str, _listed(path / _SPLITS, "splits"))) if (path / _SPLITS).is_file() else []


def _shards(folder: Path) -> list[Path]:
    """The folder may hold caches too, which its state does not list."""
    if (folder / _STATE).is_file():
        entries = _listed(folder / _STATE, "_data_files")
        return [folder / str(e.get("filename") if isinstance(e, dict) else e) for e in entries]
    return sorted(folder.glob("*.parquet")) or sorted(folder.glob("data/*.parquet"))  # as on a hub


@dataclass(frozen=True)
class _Recording:
    path: Path

    def __iter__(self) -> Iterator[Columns]:
        files = _shards(self.path) if self.path.is_dir() else [self.path]
        return grouped(batch for file in files for batch in _read(file))


def _read(file: Path) -> Iterator[Columns]:
    read = _READERS.get(Path(file.name.lower().removesuffix(".gz")).suffix, arrow.read_arrow)
    try:
        yield from read(file)
    except UnicodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as that.") from None
    except (OSError, EOFError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or error
        raise UsageError(f"Can't read {file}: {cause}") from None
