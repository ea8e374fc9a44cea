"""Imports for one Python target, kept apart from the caller's and from every other target's."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import chdir, contextmanager
from functools import cache
from importlib import metadata
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from redkey.targets.seeding import seeded_file

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
# These may lie in a target's folder, but the running program is made of them.
_RUNNING = {
    "__main__",
    "redkey",
    *(f"redkey_{p}" for p in ("spec", "impl", "properties", "reports")),
}


class SourceLoader(SourceFileLoader):
    """Ignores cached bytecode, which misses an edit that keeps a file's size within one second."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        with seeded_file(self.path):
            super().exec_module(module)


class ImportScope:
    """A target's own modules, `sys.path` entries and working folder, in force while it is active.

    Installed libraries and the standard library belong to no scope, and are imported only once.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = list(paths)
        self.modules: dict[str, ModuleType] = {}
        self.working_folder = Path.cwd()
        self._outer_path: list[str] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        hidden = {name: sys.modules.pop(name) for name in self.shadowed()}
        outer_modules, self._outer_path = set(sys.modules), list(sys.path)
        sys.modules.update(self.modules)
        sys.path[:0] = self.paths
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            with chdir(self.working_folder):
                try:
                    yield
                finally:
                    self.paths = self._own_paths()
                    self.working_folder = Path.cwd()
                    self._take(sys.modules.keys() - outer_modules)
        finally:
            sys.meta_path.remove(self)
            # A library that extends the path does so only once, and may need it later.
            lasting = [p for p in sys.path if p not in self._outer_path and is_installed(Path(p))]
            sys.path[:] = [*self._outer_path, *lasting]
            self._outer_path = []
            sys.modules.update(hidden)

    def shadowed(self) -> list[str]:
        """The modules now imported under a name that this target has a module of its own for."""
        candidates = {entry.stem for path in self.paths for entry in Path(path).glob("*")}
        packages = {
            name
            for name in candidates & sys.modules.keys()
            if not _is_library(name, _roots(sys.modules[name])) and self._provides(name)
            if not (_is_compiled(name) and self._holds(_roots(sys.modules[name])))
        }
        packages |= {_package(name) for name in self.modules}
        return [name for name in list(sys.modules) if _package(name) in packages]

    def _own_paths(self) -> list[str]:
        """With those that the target has added to `sys.path` since it became active."""
        added = [p for p in sys.path if p not in self._outer_path] if self._outer_path else []
        return list(dict.fromkeys([*map(os.path.realpath, added), *self.paths]))

    def _take(self, names: set[str]) -> None:
        """Move the target's own among these modules out of `sys.modules`."""
        roots = {name: _roots(sys.modules[name]) for name in names if "." not in name}
        own = {p for p in roots if self._holds(roots[p]) and not _is_library(p, roots[p])}
        own |= {_package(name) for name in self.modules}
        self.modules = {name: sys.modules[name] for name in names if _package(name) in own}
        compiled = set(filter(_is_compiled, own))  # these can't be imported a second time
        for name in self.modules:
            if _package(name) not in compiled:
                del sys.modules[name]

    def _holds(self, roots: set[Path]) -> bool:
        return not roots.isdisjoint([self.working_folder, *map(Path, self._own_paths())])

    def _provides(self, package: str) -> bool:
        spec = PathFinder.find_spec(package, self.paths)
        if spec is None or spec.origin:
            return spec is not None
        # A folder without __init__.py may hold only data, or be the clone of a library.
        folders = [Path(path, package) for path in self.paths]
        code = (file for f in folders for files in ("*.py", "*/*.py") for file in f.glob(files))
        return any(code) and not any(metadata.distributions(name=package))

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """As Python finds a module, but the user's own are read from their source."""
        spec = PathFinder.find_spec(name, path, target)
        roots = _roots(sys.modules.get(_package(name))) if path else import_roots(spec)
        if spec is None or _is_library(_package(name), roots):
            return None
        if not self._holds(roots):
            # Python prefers any model.py on the path to the target's model/ without __init__.py.
            overruled = not path and self._provides(name)
            return PathFinder.find_spec(name, self.paths) if overruled else None
        if type(spec.loader) is SourceFileLoader and spec.origin:
            spec.loader = SourceLoader(name, spec.origin)
        return spec


def import_roots(spec: ModuleSpec | None) -> set[Path]:
    """The `sys.path` entries in which a top-level module or package lies."""
    if spec is None:
        return set()
    if spec.submodule_search_locations:
        return {Path(folder).parent.resolve() for folder in spec.submodule_search_locations}
    return {Path(spec.origin).parent.resolve()} if spec.origin and spec.has_location else set()


def _roots(module: ModuleType | None) -> set[Path]:
    return import_roots(getattr(module, "__spec__", None))


def _package(name: str) -> str:
    return name.partition(".")[0]


def _is_library(package: str, roots: set[Path]) -> bool:
    if package in _RUNNING or (not roots and package in sys.stdlib_module_names):
        return True
    return any(is_installed(root) or package in _vendored(root) for root in roots)


def is_installed(folder: Path) -> bool:
    """Whether the folder belongs to Python or to an environment."""
    in_environment = not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
    return in_environment or folder.is_relative_to(_STANDARD_LIBRARY)


@cache
def _vendored(root: Path) -> set[str]:
    """The packages that `pip install --target` put in this folder."""
    distributions = map(metadata.PathDistribution, root.glob("*.dist-info"))
    files = (file for distribution in distributions for file in distribution.files or [])
    return {_package(file.parts[0]) for file in files}


def _is_compiled(package: str) -> bool:
    modules = (module for name, module in list(sys.modules.items()) if _package(name) == package)
    return any(isinstance(getattr(m, "__loader__", None), ExtensionFileLoader) for m in modules)
