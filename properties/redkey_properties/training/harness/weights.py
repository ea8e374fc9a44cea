"""The weights that training changes, in NumPy or in torch, and how they are moved for a while."""

import sys
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from typing import Any

import numpy as np

from redkey_properties.frameworks import as_numbers, dtype_name, to_numpy
from redkey_properties.training.harness.backup import Backup
from redkey_spec.inputs import Floats
from redkey_spec.precision import PRECISIONS, Precision


class Weights:
    """NumPy's. Which of them are trained is not known, so all count as trainable."""

    def __init__(self, declared: Mapping[str, Any]) -> None:
        self._declared = declared
        once = {id(each): name for name, each in reversed(list(declared.items()))}
        self.all = {
            name: each
            for name, each in declared.items()
            if once[id(each)] == name and self._can_move(each)
        }
        self.trainable = self.all

    def _can_move(self, weight: Any) -> bool:
        return (
            isinstance(weight, np.ndarray) and weight.dtype.kind == "f" and weight.flags.writeable
        )

    def values(self, name: str) -> Floats:
        return to_numpy(self.all[name])

    def precision(self, name: str) -> Precision:
        return PRECISIONS.get(dtype_name(self.all[name]), PRECISIONS["bfloat16"])

    def idle_row(self, name: str) -> int | None:
        """Of a table, which by design gets no gradient where it is looked up."""
        return None

    def backup(self) -> Backup:
        return Backup(self.all)

    @contextmanager
    def moved(self, changes: Mapping[str, Floats], in_float64: bool = False) -> Iterator[None]:
        declared = self._declared
        with ExitStack() as undo:
            if in_float64 and isinstance(declared, MutableMapping):
                wide = {
                    id(weight): weight.astype(float) + changes.get(name, 0)
                    for name, weight in self.all.items()
                }
                undo.callback(declared.update, dict(declared))
                declared.update({name: wide.get(id(w), w) for name, w in declared.items()})
            else:
                for name, change in changes.items():
                    undo.callback(np.copyto, self.all[name], self.all[name].copy())
                    self.all[name] += change
            yield

    def named_in(self, returned: Any) -> dict[str, Floats]:
        """The gradients that a function returned, by weight: as named, in order, or in one vector.

        It is empty if they can't be told apart.
        """
        items = {key: as_numbers(item) for key, item in flattened(returned, keep_none=True)}
        given = {key: item for key, item in items.items() if item is not None and item.ndim}
        if not given:
            return {}
        by_name = {name: key for key in given for name in self.all if _same_name(name, key)}
        readings: list[tuple[list[str], Sequence[Floats | None]]] = []
        if len(by_name) == len(given):
            readings.append((list(by_name), [given[key] for key in by_name.values()]))
        for names in self.all, self.trainable:
            readings.append((list(names), list(items.values())))
            sizes = np.cumsum([np.prod(self.all[name].shape, dtype=int) for name in names])
            if sum(item.size for item in given.values()) == sizes[-1:].sum() and len(given) == 1:
                (vector,) = given.values()
                readings.append((list(names), np.split(vector.ravel(), sizes[:-1])))
        for listed, gradients in readings:
            if self._fit(listed, gradients):
                pairs = ((n, g) for n, g in zip(listed, gradients, strict=True) if g is not None)
                return {name: each.reshape(self.all[name].shape) for name, each in pairs}
        return {}

    def _fit(self, names: Sequence[str], gradients: Sequence[Floats | None]) -> bool:
        shapes = (tuple(self.all[name].shape) for name in names)
        return len(names) == len(gradients) and all(
            each is None or each.shape in (shape, (np.prod(shape),))
            for each, shape in zip(gradients, shapes, strict=True)
        )


class TorchWeights(Weights):
    def __init__(self, modules: Sequence[Any], bystanders: Iterable[Any] = ()) -> None:
        """The `bystanders` are modules that must only be left as they are, such as a teacher."""
        self.modules, self._bystanders = modules, list(bystanders)
        named: dict[str, Any] = {}
        for module in modules:
            prefix = f"{type(module).__name__}." * bool(named)
            for name, weight in module.named_parameters():
                while prefix + name in named:
                    name += "'"
                named[prefix + name] = weight
        super().__init__(named)
        self.trainable = {name: each for name, each in self.all.items() if each.requires_grad}
        tables = (part for module in modules for part in module.modules())
        self._idle_rows = {
            id(table.weight): table.padding_idx
            for table in tables
            if isinstance(table, sys.modules["torch"].nn.Embedding)
        }

    def _can_move(self, weight: Any) -> bool:
        return bool(weight.is_floating_point() and weight.numel() and not weight.is_meta)

    def idle_row(self, name: str) -> int | None:
        row: int | None = self._idle_rows.get(id(self.all[name]))
        return row

    def backup(self) -> Backup:
        return Backup(self.trainable, [*self.modules, *self._bystanders])

    @contextmanager
    def moved(self, changes: Mapping[str, Floats], in_float64: bool = False) -> Iterator[None]:
        torch = sys.modules["torch"]
        with ExitStack() as undo:
            for name, change in changes.items():
                stored = (weight := self.all[name]).data
                undo.callback(setattr, weight, "data", stored)
                changed = stored + torch.from_numpy(np.asarray(change)).to(stored.device)
                weight.data = changed.to(torch.float64 if in_float64 else stored.dtype)
            yield


def flattened(item: Any, name: str = "", keep_none: bool = False) -> Iterator[tuple[str, Any]]:
    """Gradients may be nested, as JAX's are. A frozen weight, or an idle expert's, has None."""
    if isinstance(item, list | tuple) and not all(isinstance(each, Real) for each in item):
        item = dict(enumerate(item))
    if isinstance(item, Mapping):
        for key, inner in item.items():
            yield from flattened(inner, f"{name}.{key}", keep_none)
    elif item is not None or keep_none:
        yield name, item


def _same_name(name: str, key: str) -> bool:
    """Either may be behind a wrapper's prefix."""
    return not key[1:].isdigit() and (key.endswith(f".{name}") or name.endswith(key))
