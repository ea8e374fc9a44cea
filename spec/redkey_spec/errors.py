"""The error and the warning that users are meant to read, and helpers for wording them."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """Wrong use or unreadable input. The message names the cause and the remedy."""


class Caution(UserWarning):
    """Something about a subject that is allowed, but is probably not what the user meant."""


class Notice(Caution):
    """Something to know before the run, though nothing is amiss."""


def brief(value: object) -> str:
    """A few words for whatever a subject returned."""
    if hasattr(value, "shape"):
        return f"an array of shape {list(value.shape)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)} items"
    return f"{value!r:.60}"


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    if nearest := get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."
