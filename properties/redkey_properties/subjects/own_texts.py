"""The user's own texts: a list, or a file with one on each line."""

import json
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from redkey_spec.claims.text import Item, parts
from redkey_spec.errors import UsageError

T = TypeVar("T")

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_FORMS = 'a string, a list of two, or an object with a "text" and perhaps a "text_pair"'


class OwnTexts(tuple[Item, ...]):
    """Those that have been read. Each is a text or a pair."""

    @property
    def singly(self) -> list[str]:
        return [text for item in self for text in parts(item)]


def spread(items: Sequence[T], most: int) -> list[T]:
    """All of them, or so many from end to end."""
    count = min(most, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def read_own_texts(subject: Any) -> None:
    """For a subject with a field `texts`, as it is made."""
    object.__setattr__(subject, "texts", own_texts(subject.texts))


def own_texts(given: Any) -> OwnTexts:
    if isinstance(given, OwnTexts):
        return given
    if isinstance(given, str | PathLike):
        return _read(Path(given))
    if not isinstance(given, Iterable | None) or isinstance(given, Mapping | bytes):
        raise UsageError(f"texts must be a list of texts, or a file of them, not {given!r:.60}.")
    items = enumerate(() if given is None else given)
    return OwnTexts(_item(value, f"texts[{index}]") for index, value in items)


def _read(path: Path) -> OwnTexts:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except OSError as error:
        raise UsageError(f"Can't read the texts in {path!s:.200}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if any("\0" in line for line in lines):
        raise UsageError(f"{path} has zero bytes, as UTF-16 does. Save it as UTF-8 text.")
    places = {f"Line {n} of {path}": line for n, line in enumerate(lines, 1) if line.strip()}
    if not places:
        raise UsageError(f"{path} holds no text.")
    if path.suffix.lower() not in _JSON_LINES:
        return OwnTexts(places.values())
    return OwnTexts(_item(_parsed(line, place), place) for place, line in places.items())


def _parsed(line: str, place: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place} is not JSON ({error}). Each line must be {_FORMS}.") from None


def _item(value: Any, place: str) -> Item:
    texts = value
    if isinstance(value, Mapping):
        texts = [value[key] for key in ("text", "text_pair") if key in value]
    texts = texts if isinstance(texts, list | tuple) else [texts]
    if len(texts) not in (1, 2) or not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{place} must be {_FORMS}, not {value!r:.60}.")
    if any("\ud800" <= character <= "\udfff" for text in texts for character in text):
        raise UsageError(f"{place} is not valid Unicode: it has half of a surrogate pair.")
    return str(texts[0]) if len(texts) == 1 else (str(texts[0]), str(texts[1]))
