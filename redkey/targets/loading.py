"""The forms of a target, and loading each."""

import atexit
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from redkey.own.claims import OwnClaim, collected
from redkey.targets.imports import ImportScope
from redkey.targets.naming import Identity
from redkey.targets.python import Imported, import_place, refusing_failure
from redkey.targets.settings import Settings
from redkey_properties.adapters.server import from_server, is_url
from redkey_properties.subjects.base import Subject
from redkey_spec.errors import UsageError, suggest

_FORMS = (
    "file.py:name, package.module:name, hf:NAME, ref:NAME, exec:COMMAND, model.onnx, "
    "model.gguf, tokenizer.json, a server's URL, a CTranslate2 folder, or a file of batches"
)
EMPTY = f"A target is empty: is a variable unset? A target is {_FORMS}."
_LASTING = ExitStack()  # the scopes that `load` leaves active
atexit.register(_LASTING.close)  # while there is still an import system to put back


@dataclass(frozen=True)
class Loading:
    """How targets are loaded."""

    declared: Mapping[str, Any] = field(default_factory=dict)  # keywords that a target can't tell
    tiny: bool = False
    trust_code: bool = False
    timeout: float = 120  # of one call
    device: str | None = None  # of hf: targets; by default torch's accelerator, if it has one


@dataclass(frozen=True)
class Found:
    """A subject, and where it came from."""

    subject: Subject
    target: str | None = None  # None if it was handed over in code; empty for the reference
    variable: str = ""
    scope: ImportScope | None = None
    claims: tuple[OwnClaim, ...] = ()  # those that its target defines
    settings: Settings | None = None
    file: str = ""  # of a Python target's module

    @property
    def identity(self) -> Identity:
        target = self.target or ""
        address = f"{_split(target)[0]}:{self.variable}" if self.variable else target
        kind = type(self.subject).__name__
        return Identity(self.subject.name, kind, self.target, self.variable, address)

    @contextmanager
    def active(self) -> Iterator[None]:
        """The subject must be called within this, which has its target's modules and settings."""
        settings = self.settings.active() if self.settings else nullcontext()
        with settings, self.scope.active() if self.scope else nullcontext():
            yield


@dataclass(frozen=True)
class Loader:
    """Loads the targets of one run. Those that name the same file share one import of it."""

    how: Loading
    _imported: dict[str, Imported] = field(default_factory=dict)
    _settings: dict[str, Settings] = field(default_factory=dict)  # of each import
    _originals: dict[str, list[Found]] = field(default_factory=dict)

    def reference(self, builder: int | None) -> list[Found]:
        from redkey_properties.reference.subjects import reference_subjects

        self._refuse_tiny()
        subjects = reference_subjects(builder)
        return [Found(subject, "") for subject in _declare(subjects, self.how.declared)]

    def load(self, target: str) -> list[Found]:
        if not target.strip():
            raise UsageError(EMPTY)
        if (source := source_of(target)) not in self._imported:
            self._settings[source] = Settings()
        with refusing_failure(target), self._settings[source].active():
            return [replace(one, settings=self._settings[source]) for one in self._load(target)]

    def original(self, target: str) -> list[Found]:
        """What is declared is the subject's: its precision, say, is not the original's."""
        if target not in self._originals:
            how = replace(self.how, declared={}, tiny=self.how.tiny and target.startswith("hf:"))
            self._originals[target] = replace(self, how=how).load(target)
        return self._originals[target]

    def tokenizer(self, target: str) -> list[Found]:
        """As `original`, where only its tokenizer is wanted: a checkpoint's weights are spared."""
        if not target.startswith("hf:") or target in self._originals:
            return self.original(target)
        from redkey_properties.adapters import hf

        return [Found(hf.load_tokenizer(target.removeprefix("hf:"), self.how.trust_code), target)]

    def forget(self) -> None:
        """Let go of all but an original, so that their memory can be freed."""
        for source in self._imported.keys() - set(map(source_of, self._originals)):
            del self._imported[source]

    def _load(self, target: str) -> list[Found]:
        if not target.startswith("hf:"):
            self._refuse_tiny()
        place, name = _split(target)
        if not place:
            return [Found(subject, target) for subject in _ready_made(target, self.how)]
        if place not in self._imported:
            self._imported[place] = import_place(place)
        imported = self._imported[place]
        with collected() as later:  # a function that builds subjects may define claims too
            variables, subjects = zip(*imported.subjects(place, name), strict=True)
        claims = (*imported.claims, *later)
        pairs = zip(_declare(list(subjects), self.how.declared), variables, strict=True)
        file = getattr(imported.module, "__file__", None) or ""
        return [Found(s, target, name, imported.scope, claims, file=file) for s, name in pairs]

    def _refuse_tiny(self) -> None:
        if self.how.tiny:
            raise UsageError("--tiny shrinks only hf:NAME targets.")


def load(target: str, how: Loading | None = None) -> list[Subject]:
    """For a process with one target at a time: its imports stay in force until the next load."""
    _LASTING.close()
    return keep_active(Loader(how or Loading()).load(target))


def keep_active(found: list[Found]) -> list[Subject]:
    _LASTING.enter_context(found[0].active())
    return [one.subject for one in found]


def source_of(target: str) -> str:
    """A Python target's file or module. Any other target is its own source."""
    return _split(target)[0] or target


def file_of(target: str) -> Path:
    """The file that a target names, if it names one."""
    return Path(source_of(target))


def is_python(target: str) -> bool:
    return bool(_split(target)[0])


def _split(target: str) -> tuple[str, str]:
    """A Python target's file or module, and the name in it. Both are empty for other targets."""
    has_a_scheme = target.startswith(("hf:", "ref:", "exec:")) or is_url(target)
    if has_a_scheme or target.lower().endswith((".onnx", ".gguf")):
        return "", ""
    place, _, name = (target, "", "") if target.endswith(".py") else target.rpartition(":")
    return (place, name) if place.endswith(".py") or (place and name.isidentifier()) else ("", "")


def _ready_made(target: str, how: Loading) -> list[Subject]:
    # These take their time to import, which the command spends only in its workers.
    from redkey_properties.adapters.answering import with_its_pooled
    from redkey_properties.adapters.tokenizer_json import from_tokenizer_json

    scheme, _, rest = target.partition(":")
    if scheme == "hf":
        from redkey_properties.adapters import hf

        # The kind decides which functions there are, and `generate` must be told the two ids.
        early = {k: v for k, v in how.declared.items() if k in ("kind", "eos_id", "start_id")}
        later = {k: v for k, v in how.declared.items() if k != "kind"}
        found = hf.load(rest, tiny=how.tiny, trust_code=how.trust_code, device=how.device, **early)
        return _declare(found, later)
    if scheme == "ref":
        from redkey_properties.adapters.reference import reference

        return _declare(with_its_pooled(reference(rest)), how.declared)
    if scheme == "exec":
        from redkey_properties.adapters import process

        return _declare(process.from_process(rest, how.timeout), how.declared)
    if is_url(target):
        early = {k: v for k, v in how.declared.items() if k == "model"}
        return _declare([from_server(target, timeout=how.timeout, **early)], how.declared)
    if target.lower().endswith(".onnx"):
        from redkey_properties.adapters import onnx

        return with_its_pooled(onnx.from_onnx(Path(target), **how.declared))
    if target.lower().endswith(".gguf"):
        from redkey_properties.adapters.gguf_file import from_gguf

        return with_its_pooled(from_gguf(Path(target), **how.declared))
    if target.lower().endswith("tokenizer.json"):
        return _declare([from_tokenizer_json(Path(target))], how.declared)
    if Path(target, "model.bin").is_file():
        from redkey_properties.adapters.ctranslate2_folder import from_ctranslate2

        return [from_ctranslate2(Path(target), **how.declared)]

    from redkey_properties.adapters.recorded import subject as recorded

    if recorded.is_recording(Path(target)):
        return [*recorded.every_split(Path(target), **how.declared)]
    advice = recorded.loader_advice(Path(target))
    if Path(target).is_dir():
        raise UsageError(
            f"Can't tell what {target!r} is: a CTranslate2 folder has a model.bin. For a "
            f"checkpoint, write hf:FOLDER or ref:FOLDER. {recorded.FORMATS} {advice}".strip()
        )
    forms = advice or f"A target is {_FORMS}."
    raise UsageError(f"Can't tell what {target!r} is. {forms} {recorded.FORMATS}")


def _declare(subjects: list[Subject], declared: Mapping[str, Any]) -> list[Subject]:
    """Give each keyword to the subjects that have it."""
    keywords = [set(subject.keywords()) for subject in subjects]
    for keyword in declared.keys() - (known := set().union(*keywords)):
        raise UsageError(f"Can't declare {keyword!r}. {suggest(keyword, sorted(known))}")
    changes = [{key: declared[key] for key in declared.keys() & own} for own in keywords]
    return [replace(s, **c) if c else s for s, c in zip(subjects, changes, strict=True)]
