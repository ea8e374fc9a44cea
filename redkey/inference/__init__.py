"""What the models are for: text in, an answer out, on the NumPy reference."""

from pathlib import Path
from typing import Any

import numpy as np

from redkey.inference.generation import Wishes
from redkey.inference.tasks import TASKS, Answer, Query, write
from redkey_impl import checkpoints
from redkey_impl.checkpoints.inventory import read_config
from redkey_properties.adapters.hub import locate
from redkey_properties.adapters.sentence_folder import read_modules
from redkey_spec.errors import UsageError, suggest


def run(
    place: str | Path,
    text: str,
    second: str | None = None,
    task: str | None = None,
    **wishes: Any,
) -> Answer:
    """Do `task`, or else the one that the checkpoint's head is for. See `Wishes` for the rest."""
    if task is not None and task not in TASKS:
        raise UsageError(f"There is no task {task!r}. {suggest(task, TASKS)}")
    if any("\ud800" <= character <= "\udfff" for character in text + (second or "")):
        raise UsageError("The text is not valid Unicode. Pass it as UTF-8.")
    checkpoint = locate(place)
    query = Query(checkpoint, checkpoints.load(checkpoint.folder), text, second, Wishes(**wishes))
    name = _choose(query, task)
    chosen = TASKS[name]
    if query.wishes.sampling and chosen.run is not write:
        raise UsageError(f"The task {name} writes no text, so leave out the sampling options.")
    if (1 if second is None else 2) not in chosen.texts:
        raise UsageError(f"The task {name} takes {chosen.pair if second is None else 'one text'}.")
    return [{key: _plain(value) for key, value in row.items()} for row in chosen.run(query)]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _choose(query: Query, asked: str | None) -> str:
    suited = [name for name, task in TASKS.items() if task.suits(query.model.config)]
    if asked is None:
        # A tied decoder can write even when it is saved without a head, to embed.
        headless = read_config(query.checkpoint.folder / "config.json").task == "embed"
        if headless and read_modules(query.checkpoint):
            return "embed"
        a_pair = query.second is not None and "next-sentence" in suited and not query.masks()
        return "next-sentence" if a_pair else suited[0]
    if asked not in suited:
        raise UsageError(f"This checkpoint has no head for {asked}. It can: {', '.join(suited)}.")
    return asked
