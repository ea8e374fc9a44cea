"""A target's random weights follow the seed, so that a verdict on them can be repeated."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from redkey_properties.engine.frameworks import seeded


@contextmanager
def seeded_loading(seed: int) -> Iterator[None]:
    """Like `seeded`, but the code within may be the first to import torch."""
    seed %= 2**32
    with seeded(seed), ExitStack() as restore:
        finder = _TorchSeeder(seed, restore)
        sys.meta_path.insert(0, finder)
        restore.callback(sys.meta_path.remove, finder)
        yield


@dataclass(eq=False)
class _TorchSeeder:
    """Seeds torch as its import ends. Importing it ourselves would cost every run seconds."""

    seed: int
    restore: ExitStack

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_and_seed(module: ModuleType) -> None:
            execute(module)
            if generator := getattr(module, "default_generator", None):  # not a user's torch.py
                self.restore.callback(generator.set_state, generator.get_state())
                generator.manual_seed(self.seed)

        spec.loader.exec_module = execute_and_seed  # type: ignore[method-assign]
        return spec
