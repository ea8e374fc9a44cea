"""The error and the warning that users are meant to read, and helpers for wording them."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class UsageError(ValueError):
    """Wrong use or unreadable input. The message names the cause and the remedy."""


class Caution(UserWarning):
    """Something about a subject that is allowed, but is probably not what the user meant."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names = list(known)
    if nearest := get_close_matches(word, names, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(names)}." if names else "There is none to choose from."


def import_optional(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs {module}, which can't be imported ({error}). "
            f'In a clone of redkey, run: pip install ".[{extra}]"'
        ) from error
