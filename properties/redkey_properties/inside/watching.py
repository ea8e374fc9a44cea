"""What passes between a model's parts in one call, on one row."""

import sys
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any, NamedTuple

import numpy as np

from redkey_impl.ops import Ops
from redkey_properties import frameworks
from redkey_properties.frameworks.modules import torch_modules

# Is shown a part's name, whether this is its input, and the array, to which it may write.
See = Callable[[str, bool, Any], None]

MOST_SLOTS = 64  # of a row, whose values are kept
_OPERATIONS = (
    *("embed", "linear", "residual", "layer_norm", "rms_norm"),
    *("activate", "merge_heads", "soft_cap"),
)


class Spot(NamedTuple):
    """Where a tensor is seen."""

    module: str
    is_input: bool
    turn: int  # counts the tensors that were seen there before

    def __str__(self) -> str:
        return f"the {'input' if self.is_input else 'output'} of `{self.module or 'the model'}`"

    @property
    def maker(self) -> str:
        """The innermost module that was running just before."""
        return self.module.rpartition(".")[0] if self.is_input else self.module

    @property
    def reader(self) -> str:
        """The innermost module that runs just after."""
        return self.module if self.is_input else self.module.rpartition(".")[0]


def kept_slots(length: int) -> list[int]:
    """All of a short row's. Of a long one's, its last, and others from end to end."""
    spread = np.linspace(0, length - 1, MOST_SLOTS // 2).astype(int).tolist()
    return (
        sorted({*spread, *range(max(length - MOST_SLOTS // 2, 0), length)})
        if length > MOST_SLOTS
        else list(range(length))
    )


class Trace:
    """A `See`. It keeps each tensor that has a vector for each token, by where it was first seen.

    Where values are `forced`, it writes those into the tensor after keeping its own. Use it in a
    `with`, which puts them back, as a module may return a table that it keeps.
    """

    def __init__(self, lengths: tuple[int, ...], forced: Mapping[Spot, Any] | None = None) -> None:
        self.values: dict[Spot, Any] = {}  # [slots,D], in the order in which they were made
        self.lengths: dict[Spot, int] = {}  # of the row that each is of
        self.choices: set[Spot] = set()  # those of integers, such as each token's experts
        self.sightings: list[tuple[Spot, Spot]] = []  # each, with the first of that tensor
        self._slots = {length: kept_slots(length) for length in lengths if length > 1}
        self._forced, self._turns = forced or {}, Counter[tuple[str, bool]]()
        self._seen: dict[int, tuple[Spot, Any]] = {}  # by address: the spot, and what it held
        self._written: list[tuple[Any, Any, list[int], Any]] = []

    def __enter__(self) -> "Trace":
        return self

    def __exit__(self, *_: object) -> None:
        with sys.modules["torch"].inference_mode():  # which may write to any tensor
            for memory, layout, slots, values in reversed(self._written):
                if (storage := memory()) is not None:
                    _write(
                        values.new_empty(0, dtype=layout[0]).set_(storage, *layout[1:]),
                        slots,
                        values,
                    )
        self._seen, self._written = {}, []

    def __call__(self, module: str, is_input: bool, tensor: Any) -> None:
        if (rows := _by_token(tensor, self._slots)) is None:
            return
        spot = Spot(module, is_input, self._turns[module, is_input])
        self._turns[module, is_input] += 1
        slots = self._slots[len(rows)]
        values = rows[slots].reshape(len(slots), -1).float()
        first, held = self._seen.get(tensor.data_ptr(), (spot, None))
        if held is None or held.shape != values.shape or not held.equal(values):
            first, self.values[spot], self.lengths[spot] = spot, values, len(rows)
            if not tensor.is_floating_point():
                self.choices.add(spot)
            if spot in self._forced and 0 not in rows.stride():
                self._written.append(
                    (weakref.ref(tensor.untyped_storage()), _layout(rows), slots, values)
                )
                _write(rows, slots, values := self._forced[spot].to(values.device))
            self._seen[tensor.data_ptr()] = spot, values
        self.sightings.append((spot, first))


def _by_token(tensor: Any, lengths: Mapping[int, object]) -> Any:
    """A view with the tokens first, if just one axis is theirs."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size in lengths]
    return (
        tensor.movedim(axes[0], 0)
        if len(axes) == 1 and tensor.numel() > tensor.shape[axes[0]]
        else None
    )


def _layout(tensor: Any) -> tuple[Any, ...]:
    """What finds it again in its storage. Keeping the tensor would keep a long row's memory."""
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _write(rows: Any, slots: list[int], values: Any) -> None:
    rows[slots] = values.reshape(len(slots), *rows.shape[1:]).to(rows.dtype)


def modules_of(function: Any) -> dict[str, Any]:
    roots = enumerate(torch_modules(function))
    return {f"{n}.{name}": module for n, root in roots for name, module in root.named_modules()}


def can_be_watched(function: Any) -> bool:
    """Whether it is made of torch modules that run in Python."""
    modules = modules_of(function).values()
    return bool(modules) and not any(
        isinstance(module, sys.modules["torch"].jit.ScriptModule) for module in modules
    )


@contextmanager
def watched_modules(function: Any, see: See) -> Iterator[None]:
    """By hooks on all of torch's modules, so that none of the user's is changed."""
    names = _names(torch_modules(function))
    running: list[str] = []

    def show(name: str, is_input: bool, items: Any) -> None:
        items = list(items.values()) if isinstance(items, Mapping) else items
        for item in items if isinstance(items, list | tuple) else [items]:
            if frameworks.is_tensor(item, or_indexes=True):
                see(name, is_input, item)

    def before(module: Any, given: Any) -> None:
        caller = "".join(running[-1:])
        known = names.get(module) or [f"{caller}.{type(module).__name__}".lstrip(".")]
        name = next((name for name in known if name.startswith(f"{caller}.")), known[0])
        running.append(name)
        show(name, True, given)

    def after(module: Any, given: Any, returned: Any) -> None:
        show(running.pop(), False, returned)

    hooks = sys.modules["torch"].nn.modules.module
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # `torch.compile` has one
        stack.enter_context(hooks.register_module_forward_pre_hook(before))
        stack.enter_context(hooks.register_module_forward_hook(after))
        yield


def _names(roots: list[Any]) -> dict[Any, list[str]]:
    """Each module's, as layers may share one. A root that another holds is named as part of it."""
    held = {module for root in roots for module in root.modules() if module is not root}
    names: dict[Any, list[str]] = {}
    for index, root in enumerate(root for root in roots if root not in held):
        prefix = type(root).__name__ if index else ""
        for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            names.setdefault(module, []).append(name.replace("_orig_mod.", ""))
    return names


def watched_ops(ops: Ops, see: See) -> Ops:
    """The reference's parts are its operations."""
    from_numpy = sys.modules["torch"].from_numpy

    def watching(operation: Callable[..., Any]) -> Callable[..., Any]:
        def run(name: str, *given: Any) -> Any:
            if operation.__name__ != "embed" and given[0].flags.writeable:
                see(name, True, from_numpy(given[0]))
            result = operation(name, *given)
            see(name, False, from_numpy(result))
            return result

        return run

    watched = copy(ops)
    vars(watched).update({name: watching(getattr(ops, name)) for name in _OPERATIONS})
    return watched
