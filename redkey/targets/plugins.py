"""Files, modules and installed packages whose claims apply to every subject."""

import inspect
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import invalidate_caches, metadata
from pathlib import Path
from types import ModuleType
from weakref import WeakKeyDictionary

from redkey.own.claims import OwnClaim, in_force
from redkey.targets.imports import is_installed
from redkey.targets.python import import_file, import_named, refusing_failure
from redkey_spec.errors import Caution, UsageError

# The `--plugin` that brought each claim; empty for an entry point, which needs no naming.
_BROUGHT_BY: WeakKeyDictionary[OwnClaim, str] = WeakKeyDictionary()


def load(plugins: Iterable[str] = ()) -> None:
    """Import the installed plugins and then these, as the caller's own imports."""
    for entry_point in metadata.entry_points(group="redkey"):
        _load_installed(entry_point)
    for plugin in dict.fromkeys(plugins):
        with _bringing_claims(f"the plugin {plugin}", plugin):
            module = _import(plugin)
        if plugin not in map(_BROUGHT_BY.get, in_force()) and not _refers_to_claims(module):
            raise UsageError(f"The plugin {plugin} defines no claim. Use @redkey.claim in it.")


@cache
def _load_installed(entry_point: metadata.EntryPoint) -> None:
    with _bringing_claims(f"the installed plugin {entry_point.value}", ""):
        if inspect.isfunction(define := entry_point.load()):
            define()


@contextmanager
def _bringing_claims(what: str, plugin: str) -> Iterator[None]:
    before = in_force()
    with refusing_failure(what):
        yield
    _BROUGHT_BY.update({own: plugin for own in in_force() if own not in before})


def _import(plugin: str) -> ModuleType:
    if not plugin.strip():
        raise UsageError("Its name is empty: is a variable unset?")
    invalidate_caches()
    is_file = plugin.endswith(".py")
    folder = str(Path(plugin).resolve().parent if is_file else Path.cwd())
    if folder not in sys.path:  # as when it is run, it may import its neighbours
        sys.path.insert(0, folder)
    return import_file(Path(plugin)) if is_file else import_named(plugin)


def _refers_to_claims(module: ModuleType) -> bool:
    """Whether it is, or imports, a package whose claims were in force already."""
    held = [module, *vars(module).values()]
    packages = {item.__name__.partition(".")[0] for item in held if inspect.ismodule(item)}
    return any(isinstance(item, OwnClaim) for item in held) or any(
        own.origin.module.partition(".")[0] in packages for own in in_force()
    )


def from_entry_point(own: OwnClaim) -> bool:
    return _BROUGHT_BY.get(own) == ""


def to_repeat() -> list[str] | None:
    """The plugins that would give a command the claims in force. None if some can't be imported."""
    plugins = []
    for own in in_force():
        module, file = own.origin.module, own.origin.file
        if own in _BROUGHT_BY:
            plugins.append(_BROUGHT_BY[own])
        elif file is None or module == "__main__":
            return None
        elif is_installed(file) or file.with_name("__init__.py").exists():
            plugins.append(module)
        else:
            plugins.append(os.path.relpath(file))
    return list(dict.fromkeys(filter(None, plugins)))


def warn_of_conftests(folders: Iterable[Path], loaded: Iterable[OwnClaim]) -> None:
    """Only pytest imports a conftest.py, and not even pytest imports every one."""
    files = {(folder / "conftest.py").resolve() for folder in folders}
    for file in sorted(files - {own.origin.file for own in loaded if own.origin.file}):
        code = file.read_bytes() if os.access(file, os.R_OK) and file.is_file() else b""
        if re.search(rb"redkey\.claim\(|from redkey import .*\bclaim\b", code):
            advice = "Name it with --plugin or --redkey-plugin, or in Python import it."
            message = f"The claims in {os.path.relpath(file)} are not tried. {advice}"
            warnings.warn(Caution(message), stacklevel=2)
