"""The subjects of `file.py`, `file.py:name` and `package.module:name`."""

import inspect
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from redkey.own.claims import OwnClaim, collected
from redkey.targets.imports import ImportScope, SourceLoader, import_roots, is_installed
from redkey_properties.engine.tracebacks import headline, users_traceback
from redkey_properties.subjects.base import Subject, library_class
from redkey_properties.subjects.text import TextModel
from redkey_spec.errors import Caution, UsageError, suggest
from redkey_spec.results import few

_RUNNING_FILES: dict[Path, ModuleType] = {}  # a file may name itself as a target
_NO_MAIN = 'Code under `if __name__ == "__main__"` is not run.'


@dataclass(frozen=True)
class Imported:
    """A file or module, freshly imported in a scope of its own."""

    module: ModuleType
    scope: ImportScope
    claims: list[OwnClaim]

    def subjects(self, place: str, name: str) -> list[tuple[str, Subject]]:
        """What `name` gives, or else every subject of the module, each with its variable."""
        items = vars(self.module)
        subjects = {key: item for key, item in items.items() if isinstance(item, Subject)}
        if not name and subjects:
            _warn_of_left_out(place, items, subjects.values())
            self._refuse_if_all_imported(place, subjects)
            return list(subjects.items())
        name = name or next(
            (key for key, it in items.items() if library_class(it) == "Trainer"), ""
        )
        if not name:
            raise UsageError(
                f"{place} defines no subject. {_NO_MAIN} "
                f"You may also name a function that builds one: {place}:NAME"
            )
        with self.scope.active():
            if not hasattr(self.module, name):
                public = [key for key in items if not key.startswith("_")]
                advice = suggest(name, subjects or public)
                raise UsageError(f"{place} has no name {name!r}. {advice}")
            given = as_subjects(getattr(self.module, name), f"{place}:{name}")
        if len(given) == 1:
            return [(name, given[0])]
        variables = {subject: key for key, subject in reversed(subjects.items())}
        return [(variables.get(s, f"{name}[{index}]"), s) for index, s in enumerate(given)]

    def _refuse_if_all_imported(self, place: str, subjects: Mapping[str, Subject]) -> None:
        """A submission that imports a starter's example would get that example's verdict."""
        modules = (*self.scope.modules.values(), *sys.modules.values())
        others = (m for m in modules if isinstance(m, ModuleType) and m is not self.module)
        # Asking a lazy module for its attributes in the usual way would import it.
        spaces = (object.__getattribute__(module, "__dict__") for module in others)
        elsewhere = {id(item) for space in spaces for item in list(space.values())}
        if elsewhere.issuperset(map(id, subjects.values())):
            raise UsageError(
                f"{place} has only subjects that it imports: {few(subjects)}. {_NO_MAIN} "
                f"If they are the ones to check, name them as {place}:NAME."
            )


def _warn_of_left_out(place: str, items: Mapping[str, Any], chosen: Collection[Subject]) -> None:
    for variable, item in items.items():
        if not isinstance(item, dict | list | tuple):
            continue
        held = item.values() if isinstance(item, dict) else item
        if any(isinstance(one, Subject) and one not in chosen for one in held):
            advice = f"The subjects in `{variable}` are left out of {place}. Name a list of them"
            warnings.warn(Caution(f"{advice} as {place}:NAME."), stacklevel=2)


def import_place(place: str) -> Imported:
    invalidate_caches()
    is_file = place.endswith(".py")
    # As when a file is run, it may import its neighbours.
    paths = [str(Path(place).resolve().parent)] if is_file else _module_paths(place)
    while True:
        scope = ImportScope(paths)
        shadowed = set(scope.shadowed())
        # The code may extend `sys.path`, and then be handed a module that the caller had imported
        # under the same name. If so, import it again, with those folders known from the start.
        try:
            with collected() as claims, scope.active():
                module = import_file(Path(place)) if is_file else import_named(place)
            if shadowed.issuperset(scope.shadowed()) or scope.paths == paths:
                return Imported(module, scope, claims)
        except Exception:
            if shadowed.issuperset(scope.shadowed()) or scope.paths == paths:
                raise
        paths = scope.paths


def _module_paths(name: str) -> list[str]:
    """The working folder, and the folder of the module's package unless that is a library."""
    here = str(Path.cwd())
    package = name.partition(".")[0]
    spec = PathFinder.find_spec(package, [here]) or PathFinder.find_spec(package)
    return [here, *(str(root) for root in import_roots(spec) if not is_installed(root))]


def import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    path, name = path.resolve(), path.stem.replace(".", "_")
    if path in _RUNNING_FILES:
        return _RUNNING_FILES[path]
    while name in sys.modules:  # a library's name
        name += "_"
    loader = SourceLoader(name, str(path))
    spec = spec_from_file_location(name, path, loader=loader, submodule_search_locations=None)
    assert spec
    module = sys.modules[name] = _RUNNING_FILES[path] = module_from_spec(spec)
    try:
        loader.exec_module(module)
    finally:
        del _RUNNING_FILES[path]
    return module


def import_named(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, but something that it imports is not
        raise UsageError(f"There is no module {name}. For a file, write its .py too.") from None


@contextmanager
def refusing_failure(what: str) -> Iterator[None]:
    """Whatever goes wrong while `what` loads is wrong use, and the message names it."""
    try:
        yield
    except KeyboardInterrupt:
        raise
    except UsageError as error:
        if what in str(error):
            raise
        raise UsageError(f"Can't load {what}: {error}") from None
    except BaseException as error:  # SystemExit too, and pytest's skip
        trace = users_traceback(error)
        raise UsageError(f"Can't load {what}: {headline(error)}\n{trace}") from None


def as_subjects(value: Any, origin: str) -> list[Subject]:
    """A subject, several, or a function that returns either."""
    if subjects := _library_subjects(value):
        return subjects
    if callable(value) and not hasattr(value, "forward") and _takes_nothing(value):
        value = value()
        value = _library_subjects(value) or value
    several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = list(value) if several and not hasattr(value, "forward") else [value]
    items = [each for item in items for each in _library_subjects(item) or [item]]
    if not items:
        raise UsageError(f"{origin} holds no subject.")
    for item in items:
        if not isinstance(item, Subject):
            raise UsageError(
                f"{origin} gives a {type(item).__name__}, not a subject. Wrap it, as in "
                "redkey.Decoder(forward, vocab_size=..., max_length=...)."
            )
    return items


def _library_subjects(value: Any) -> list[Subject]:
    """The subjects of a library's own object, if it needs no wrapping."""
    if library_class(value) == "Trainer":
        from redkey_properties.adapters.hf.trainer import from_trainer

        return from_trainer(value)
    if library_class(value) == "PreTrainedTokenizerBase":
        from redkey_properties.adapters.hf.text_side import tokenizer_subject

        return [tokenizer_subject(value, name=type(value).__name__)]
    return [TextModel(value, name=type(value).__name__)] if library_class(value) else []


def _takes_nothing(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True
