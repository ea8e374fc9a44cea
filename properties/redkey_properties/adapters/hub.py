"""Checkpoints by folder or hub name. Only data is fetched: no pickle and no code."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from redkey_impl.checkpoints.files import INDEX, WEIGHTS, Tensor, read_json, shard_names
from redkey_impl.checkpoints.inventory import Inventory, account, read_config, take_inventory
from redkey_properties.frameworks import import_optional
from redkey_spec.errors import UsageError

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class NotCached(UsageError):
    """A file that the model may have is not in the cache, and the hub can't be reached."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. Those on the hub are downloaded when they are first asked for."""

    folder: Path
    hub_name: str | None = None

    def __str__(self) -> str:
        return self.hub_name or str(self.folder)

    def find(self, name: str) -> Path | None:
        """None only if the model has no such file: a cache may hold just some of them."""
        path = self.folder / name
        if path.exists():
            return path
        if self.hub_name is None or self._known_absent(name):
            return None
        hub = import_optional("huggingface_hub", "hub")
        try:
            return Path(hub.hf_hub_download(self.hub_name, name, revision=self._commit))
        except Exception as error:  # its errors, and those of its HTTP client, vary by release
            raise NotCached(
                f"{name} of {self} is not in the cache, and the hub did not give it "
                f"({type(error).__name__}). The answer may depend on it, so run this once where "
                f"the hub can be reached. If the cache is whole, give its folder: {self.folder}"
            ) from None

    def settings(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, which is empty if the model has no such file."""
        path = self.find(name)
        return read_json(path) if path else {}

    @property
    def _commit(self) -> str:
        return self.folder.name  # as the hub's cache names its folders

    def _known_absent(self, name: str) -> bool:
        if self._listing is not None:
            return name not in self._listing
        hub = import_optional("huggingface_hub", "hub")
        cached = hub.try_to_load_from_cache(self.hub_name, name, revision=self._commit)
        return cached is hub._CACHED_NO_EXIST

    @cached_property
    def _listing(self) -> list[str] | None:
        """The model's files, if the hub tells them now or ever did."""
        hub = import_optional("huggingface_hub", "hub")
        with suppress(Exception):  # newer releases keep the list of a model that was fetched whole
            tree = hub.get_cached_repo_tree(self.hub_name, revision=self._commit)
            return [file.path for file in tree]
        kept = Path(hub.constants.HF_ASSETS_CACHE, "redkey", f"{self._commit}.json")
        with suppress(OSError, ValueError):
            return list(json.loads(kept.read_bytes()))
        names: list[str] | None = None
        with suppress(Exception):  # offline, or with a cache that is read-only
            names = hub.list_repo_files(self.hub_name, revision=self._commit)
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.write_text(json.dumps(names))
        return names


def locate(checkpoint: str | Path) -> Checkpoint:
    """A checkpoint whose folder holds its configuration and its weights."""
    if folder := local_folder(checkpoint):
        return Checkpoint(folder)
    with _hub(checkpoint) as hub:
        config = Path(hub.hf_hub_download(checkpoint, "config.json"))
    read_config(config)  # what it refuses is not worth fetching
    found = Checkpoint(config.parent, str(checkpoint))
    if not (config.parent / INDEX).exists() and found.find(WEIGHTS):
        return found
    if (index := found.find(INDEX)) is None:
        raise UsageError(
            f"{checkpoint} has no {WEIGHTS}. If the hub has only a pickle (.bin) and you trust "
            "it, load it with transformers and write a folder with save_pretrained."
        )
    for shard in shard_names(index):
        if shard.endswith(".safetensors"):
            found.find(shard)
    return found


def inventory(checkpoint: str | Path) -> Inventory:
    """What a checkpoint holds, by its headers. No weights are read or downloaded."""
    if folder := local_folder(checkpoint):
        return take_inventory(folder)
    with _hub(checkpoint) as hub:
        path = Path(hub.hf_hub_download(checkpoint, "config.json"))
        if _holds_weights(path.parent):
            return take_inventory(path.parent)
        config = read_config(path)
        files = hub.get_safetensors_metadata(checkpoint).files_metadata
    tensors = [
        Tensor(name, header.dtype, tuple(header.shape), Path(file), header.data_offsets[0])
        for file, metadata in files.items()
        for name, header in metadata.tensors.items()
    ]
    return account(config, tensors, str(checkpoint))


def _holds_weights(folder: Path) -> bool:
    names = shard_names(folder / INDEX) if (folder / INDEX).exists() else [WEIGHTS]
    return all((folder / name).exists() for name in names)


def local_folder(checkpoint: str | Path) -> Path | None:
    """The folder that is meant, or None for a name on the hub."""
    path = Path(checkpoint).expanduser()
    if path.is_dir():
        return path
    if path.is_file():
        if path.name in ("config.json", WEIGHTS, INDEX):
            return path.parent
        raise UsageError(f"{path} is a file. Give the folder that holds config.json and {WEIGHTS}.")
    if isinstance(checkpoint, Path) or not _HUB_NAME.fullmatch(checkpoint):
        raise UsageError(f"There is no folder {checkpoint}, and it is not a name on the hub.")
    return None


@contextmanager
def _hub(name: str | Path) -> Iterator[Any]:
    hub = import_optional("huggingface_hub", "hub")
    errors = import_optional("huggingface_hub.errors", "hub")
    try:
        yield hub
    except UsageError:
        raise
    except errors.GatedRepoError:
        raise UsageError(
            f"{name} is gated. Ask for access on its page, and log in with `hf auth login`."
        ) from None
    except errors.NotASafetensorsRepoError:
        raise UsageError(
            f"{name} has no {WEIGHTS}. Download its config.json, and count that instead."
        ) from None
    except Exception as error:  # its errors, and those of its HTTP client, vary by release
        raise UsageError(
            f"There is no folder {name}, and the hub did not give a model of that name "
            f"({type(error).__name__}). Check the name, and that the hub can be reached."
        ) from None
