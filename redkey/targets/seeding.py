"""A target's random weights follow the seed, so that a verdict on them can be repeated."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from os.path import realpath, relpath
from pathlib import Path
from types import ModuleType

from redkey_properties.frameworks import seeded, seeded_torch


@contextmanager
def seeded_loading(seed: int, target: str, compared: bool) -> Iterator[None]:
    """Like `seeded`, but the code within may be the first to import torch.

    Models that are `compared` must not match merely for having been seeded alike. So each target
    then has a seed of its own, and so has each of the user's files, whoever imports it: a port may
    import its original's file, and copy the random weights.
    """
    seeder = _Seeder(seed, compared)
    sys.meta_path.insert(0, seeder)
    try:
        with seeder.stream(target):
            yield
    finally:
        sys.meta_path.remove(seeder)


def seeded_file(path: str) -> AbstractContextManager[None]:
    """For running one of the user's files."""
    seeder = next((finder for finder in sys.meta_path if isinstance(finder, _Seeder)), None)
    if seeder is None or not seeder.compared:
        return nullcontext()
    return seeder.stream(f"file {relpath(realpath(path), seeder.folder)}")


@dataclass(eq=False)
class _Seeder:
    """Also seeds torch as its import ends. Importing it ourselves would cost every run seconds."""

    seed: int
    compared: bool
    folder: Path = field(default_factory=Path.cwd)  # a file may change the working one
    streams: list[tuple[int, ExitStack]] = field(default_factory=list)  # the outermost first

    @contextmanager
    def stream(self, name: str) -> Iterator[None]:
        seed = self.seed % 2**32
        seed = zlib.crc32(ascii(name).encode(), seed) if self.compared else seed
        with seeded(seed), ExitStack() as restore:
            self.streams.append((seed, restore))
            restore.callback(self.streams.pop)
            yield

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            if hasattr(module, "default_generator"):  # not a user's torch.py
                for seed, restore in self.streams:
                    restore.enter_context(seeded_torch(seed))

        spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec
