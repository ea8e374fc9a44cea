"""From what the user names on the command line to subjects."""

import importlib.util
import inspect
import sys
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from redkey_properties.tracebacks import headline, users_traceback
from redkey_spec.errors import UsageError, suggest
from redkey_spec.subject import Subject

REFERENCE = ""  # no target at all
_FORMS = (
    "file.py:name, package.module:name, hf:NAME, ref:NAME, exec:COMMAND, model.onnx, "
    "or a file of batches"
)


@dataclass(frozen=True)
class Loading:
    """How targets are loaded."""

    declared: Mapping[str, Any] = field(default_factory=dict)  # keywords that a target can't tell
    tiny: bool = False
    trust_code: bool = False
    timeout: float = 120  # of one call


def unique(names: Iterable[str]) -> list[str]:
    taken: Counter[str] = Counter()
    result = []
    for name in names:
        free = name
        while taken[free]:
            taken[name] += 1
            free = f"{name} #{taken[name]}"
        taken[free] += 1
        result.append(free)
    return result


def load(target: str, how: Loading | None = None) -> list[Subject]:
    try:
        return _load(target, how or Loading())
    except UsageError:
        raise
    except (Exception, SystemExit) as error:
        trace = users_traceback(error)
        raise UsageError(f"Can't load {target}: {headline(error)}\n{trace}") from None


def _load(target: str, how: Loading) -> list[Subject]:
    scheme, _, rest = target.partition(":")
    if how.tiny and scheme != "hf":
        raise UsageError("--tiny shrinks only hf:NAME targets.")
    if target == REFERENCE:
        from redkey_properties.reference import reference_models
        from redkey_properties.reference_data import reference_objectives
        from redkey_properties.reference_learners import reference_learners

        subjects = [*reference_models(), *reference_objectives(), *reference_learners()]
        return _declare(subjects, how.declared)
    if scheme == "hf":
        from redkey.adapters import hf

        # transformers' `generate` must be told these too.
        ids = {key: how.declared[key] for key in how.declared.keys() & {"eos_id", "start_id"}}
        return _declare(
            hf.load(rest, tiny=how.tiny, trust_code=how.trust_code, **ids), how.declared
        )
    if scheme == "ref":
        from redkey.adapters.reference import reference

        return _declare([reference(rest)], how.declared)
    if scheme == "exec":
        from redkey.adapters import process

        return _declare(process.from_process(rest, how.timeout), how.declared)
    if target.lower().endswith(".onnx"):
        from redkey.adapters import onnx

        return [onnx.from_onnx(Path(target), **how.declared)]
    place, _, name = (target, "", "") if target.endswith(".py") else target.rpartition(":")
    if place.endswith(".py") or (place and name.isidentifier()):
        return _declare(_from_python(place, name), how.declared)

    from redkey.adapters import recorded

    if target.lower().endswith(tuple(recorded.SUFFIXES)):
        return [recorded.recorded_batches(target, **how.declared)]
    raise UsageError(f"Can't tell what {target!r} is. A target is {_FORMS}.")


def _declare(subjects: list[Subject], declared: Mapping[str, Any]) -> list[Subject]:
    """Give each keyword to the subjects that have it."""
    keywords = [{field.name for field in fields(subject)} for subject in subjects]
    for keyword in declared.keys() - (known := set().union(*keywords)):
        raise UsageError(f"Can't declare {keyword!r}. {suggest(keyword, sorted(known))}")
    changes = [{key: declared[key] for key in declared.keys() & own} for own in keywords]
    return [replace(s, **c) if c else s for s, c in zip(subjects, changes, strict=True)]


def _from_python(place: str, name: str) -> list[Subject]:
    module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    subjects = {key: item for key, item in vars(module).items() if isinstance(item, Subject)}
    if not name and subjects:
        return list(subjects.values())
    if not name:
        raise UsageError(
            f"{place} defines no subject. Name a function that builds one: {place}:NAME"
        )
    if not hasattr(module, name):
        public = [key for key in vars(module) if not key.startswith("_")]
        raise UsageError(f"{place} has no name {name!r}. {suggest(name, subjects or public)}")
    return as_subjects(getattr(module, name), f"{place}:{name}")


def as_subjects(value: Any, origin: str) -> list[Subject]:
    """A subject, several, or a function that returns either."""
    if callable(value) and not hasattr(value, "forward") and _takes_nothing(value):
        value = value()
    several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
    items = list(value) if several and not hasattr(value, "forward") else [value]
    if not items:
        raise UsageError(f"{origin} holds no subject.")
    for item in items:
        if not isinstance(item, Subject):
            raise UsageError(
                f"{origin} gives a {type(item).__name__}, not a subject. Wrap it, as in "
                "redkey.Decoder(forward, vocab_size=..., max_length=...)."
            )
    return items


def _takes_nothing(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        return False
    return True


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    path, name = path.resolve(), path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    sys.path.insert(0, str(path.parent))  # as when it is run: it may import its neighbours
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, but something that it imports is not
        raise UsageError(f"There is no module {name}. A target is {_FORMS}.") from None
