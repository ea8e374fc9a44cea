"""A file or a folder of batches, as subjects."""

from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from redkey_properties.adapters.recorded import layout
from redkey_properties.adapters.recorded.recording import SUFFIXES, Recording
from redkey_properties.batches.columns import CHECK_THE_LOADER, CHECK_THE_WINDOWS
from redkey_properties.subjects.batches import Batches
from redkey_spec.errors import UsageError

_BARE_TOKENS = (".bin", ".idx", ".ds", ".memmap", ".tokens")
_RAW_TEXT = (".txt", ".txt.gz", ".csv", ".tsv")
FORMATS = f"Batches are read from {', '.join(SUFFIXES)}, or from a folder of those."


def is_recording(path: Path) -> bool:
    if path.is_dir():
        return layout.has_data(path)
    return path.name.lower().endswith(SUFFIXES) or bool(_named_split(path))


def loader_advice(path: Path) -> str:
    """A sentence, if this is data of which only a loader makes batches."""
    names = [file.name.lower() for file in ([*path.glob("*")] if path.is_dir() else [path])]
    if not path.exists() or "config.json" in names:
        return ""
    if any(name.endswith(_BARE_TOKENS) for name in names):
        what, line = "Bare token ids have no rows and no labels", CHECK_THE_WINDOWS
    elif any(name.endswith(_RAW_TEXT) for name in names):
        what, line = "Raw text has no ids and no labels", CHECK_THE_LOADER
    else:
        return ""
    return f"{what}, so check the loader that reads {path}: {line}."


def recorded_batches(path: str | PathLike[str], **facts: Any) -> Batches:
    """A file, a folder or FOLDER/SPLIT as a subject. `facts` are keywords of `Batches`."""
    path = Path(path)
    if not is_recording(path):
        raise UsageError(f"Can't tell how to read {path}. {FORMATS} {loader_advice(path)}".strip())
    splits = _splits(path)
    if len(splits) > 1:
        first = path / next(iter(splits))
        raise UsageError(f"{path} has the splits {', '.join(splits)}. Name one: {first}")
    [files] = splits.values()
    facts.setdefault("name", _name(path))
    return Batches(_recording(path, files), **facts)


def every_split(path: Path, **facts: Any) -> list[Batches]:
    name, splits = facts.pop("name", _name(path)), _splits(path)
    subjects = []
    for split, files in splits.items():
        recording = _recording(path / split, files, held_out=split != "train" and "train" in splits)
        subjects.append(Batches(recording, name=f"{name}/{split}" if split else name, **facts))
    return subjects


def _name(path: Path) -> str:
    return path.resolve().name if path.is_dir() else path.name


def _splits(path: Path) -> dict[str, list[Path]]:
    if path.is_dir():
        return layout.splits(path) or {"": []}
    return {"": _named_split(path) or [path]}


def _named_split(path: Path) -> list[Path]:
    """FOLDER/SPLIT names a split, also where that is no folder of its own."""
    if path.exists() or path.suffix or len(path.parts) < 2 or not path.parent.is_dir():
        return []
    return layout.splits(path.parent).get(path.name, [])


def _recording(path: Path, files: list[Path], held_out: bool = False) -> Recording:
    """A test split may keep its labels to itself, which must not stop the check of the others."""
    try:
        recording = Recording(files)
        empty = recording.is_empty()
    except UsageError:
        with suppress(UsageError):
            if held_out and not (ids := Recording(files, without_labels=True)).is_empty():
                return ids
        raise
    if empty:
        raise UsageError(f"{path} holds no batch.")
    return recording
