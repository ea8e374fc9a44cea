"""Which files of a folder hold its data, and which split each is of, as `datasets` has it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from redkey_properties.adapters.recorded.recording import SUFFIXES, Recording, suffix_of
from redkey_spec.errors import UsageError

_SPLITS, _STATE = "dataset_dict.json", "state.json"  # as `save_to_disk` writes them
_JSON = {".jsonl", ".ndjson", ".json"}
_WEIGHTS = ("*model*.bin", "*model*.safetensors", "*.onnx", "*.gguf")
_DESCRIPTION = re.compile(r"(.*[-._])?(config|index|infos?|manifest|meta|metadata|stats)\.json")
_WORDS = {
    "train": "train training",
    "validation": "validation valid val dev",
    "test": "test testing eval evaluation",
}
_SPLIT_OF = {word: split for split, words in _WORDS.items() for word in words.split()}
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*")


def has_data(folder: Path) -> bool:
    """A checkpoint has JSON files too, and may have a log in JSON Lines."""
    if (folder / _SPLITS).is_file() or (folder / _STATE).is_file():
        return True
    notes = _JSON if any(folder.glob("*.safetensors")) else {".json"}
    checkpoint = any(folder.glob("*config.json"))
    return any(not checkpoint or suffix_of(file) not in notes for file in _files(folder))


def splits(folder: Path) -> dict[str, list[Path]]:
    """Each one's files, in order. If the folder has no splits, the one name is empty."""
    if (folder / _SPLITS).is_file():
        names = map(str, _listed(folder / _SPLITS, "splits"))
        return {name: list(_files(folder / name)) for name in names}
    found: dict[str, list[Path]] = defaultdict(list)
    for file in _shards(list(_files(folder))):
        found[_split(file.relative_to(folder))].append(file)
    if len(found) > 1:  # no file is left out, though its name shows no split
        for file in found.pop("", []):
            *above, _ = file.relative_to(folder).parts
            found[above[-1] if above and above != ["data"] else "other"].append(file)
    return dict(sorted(found.items(), key=lambda split: split[0] != "train"))


def _listed(file: Path, key: str) -> list[Any]:
    try:
        return list(json.loads(file.read_bytes())[key])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"Can't read the {key} in {file}: {error}") from None


def _files(folder: Path) -> Iterator[Path]:
    if (folder / _STATE).is_file():  # the folder may hold caches too, which its state does not list
        for entry in _listed(folder / _STATE, "_data_files"):
            yield folder / str(entry.get("filename") if isinstance(entry, dict) else entry)
        return
    for path in sorted(folder.glob("[!._]*"), key=_by_number):  # the others are tools' own
        name = path.name.lower()
        if path.is_dir():
            leads_back = folder.resolve().is_relative_to(path.resolve())  # as a link may
            if not leads_back and not _is_model(path):
                yield from _files(path)
        elif name.endswith(SUFFIXES) and name != _SPLITS and not _DESCRIPTION.fullmatch(name):
            yield path


def _is_model(folder: Path) -> bool:
    """Its JSON files are a vocabulary or settings, and no data."""
    return (folder / "config.json").is_file() and any(any(folder.glob(name)) for name in _WEIGHTS)


def _by_number(path: Path) -> list[Any]:
    """So that 10 comes after 9."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", path.name))]


def _shards(files: list[Path]) -> list[Path]:
    """Beside the shards, JSON may be notes or the raw text, and .npy an index."""
    kinds = {suffix_of(file) for file in files}
    readable = {
        kind
        for kind in kinds & _JSON
        if any(_holds_batches(file) for file in files if suffix_of(file) == kind)
    }
    kinds = ((kinds - _JSON - {".npy"}) | readable) or kinds & {".npy"} or kinds
    return [file for file in files if suffix_of(file) in kinds]


def _holds_batches(file: Path) -> bool:
    with suppress(UsageError):
        return not Recording([file]).is_empty()
    return False


def _split(file: Path) -> str:
    """By the name of a folder above it, or else by its own."""
    for folder in file.parts[:-1]:
        if split := _mentioned(folder):
            return folder if "_" in folder and not re.search(r"\d", folder) else split
    shard, split = _SHARD.fullmatch(file.name), _mentioned(file.name)
    return shard[1] if shard and (split or file.parent.name == "data") else split


def _mentioned(name: str) -> str:
    words = re.split(r"[-._= \d]+", name.lower())
    return next((_SPLIT_OF[word] for word in words if word in _SPLIT_OF), "")
