"""Checkpoints by folder or hub name."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from redkey_impl.checkpoints.files import INDEX, WEIGHTS, Tensor
from redkey_impl.checkpoints.inventory import Inventory, account, read_config, take_inventory
from redkey_spec.errors import UsageError, import_optional

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Data alone: no pickle and no code is ever fetched.
_FILES = (
    *("config.json", WEIGHTS, INDEX, "model-*.safetensors", "1_Pooling/config.json"),
    *("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "merges.txt"),
    "modules.json",
)


def locate(checkpoint: str | Path) -> Path:
    """The folder that holds a checkpoint. One on the hub is downloaded, once."""
    if folder := local_folder(checkpoint):
        return folder
    with _hub(checkpoint) as hub:
        config = Path(hub.hf_hub_download(checkpoint, "config.json"))
        read_config(config)  # what it refuses is not worth fetching
        hush = (config.parent / WEIGHTS).exists() and not hub.utils.are_progress_bars_disabled()
        if hush:  # or a bar is drawn even when there is nothing to fetch
            hub.utils.disable_progress_bars()
        try:
            folder = Path(hub.snapshot_download(checkpoint, allow_patterns=_FILES))
        finally:
            if hush:
                hub.utils.enable_progress_bars()
    if not any((folder / name).exists() for name in (WEIGHTS, INDEX)):
        raise UsageError(
            f"No {WEIGHTS} of {checkpoint} is at hand. If the hub has only a pickle (.bin) and "
            "you trust it, load it with transformers and write a folder with save_pretrained."
        )
    return folder


def inventory(checkpoint: str | Path) -> Inventory:
    """What a checkpoint holds, by its headers. No weights are read or downloaded."""
    if folder := local_folder(checkpoint):
        return take_inventory(folder)
    with _hub(checkpoint) as hub:
        path = Path(hub.hf_hub_download(checkpoint, "config.json"))
        if (path.parent / WEIGHTS).exists():
            return take_inventory(path.parent)
        config = read_config(path)
        files = hub.get_safetensors_metadata(checkpoint).files_metadata
    tensors = [
        Tensor(name, header.dtype, tuple(header.shape), Path(file), header.data_offsets[0])
        for file, metadata in files.items()
        for name, header in metadata.tensors.items()
    ]
    return account(config, tensors, str(checkpoint))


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
    try:
        yield hub
    except UsageError:
        raise
    except Exception as error:  # its errors, and those of its HTTP client, vary by release
        raise UsageError(
            f"There is no folder {name}, and the hub did not give a model of that name "
            f"({type(error).__name__}). Check the name, and that the hub can be reached."
        ) from None
