"""Putting weights and optimisers back as they were, after real steps of training."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np

from redkey_properties.frameworks.backward import before_each_step, held_by


class Backup:
    """Trainable weights are copied at once. A frozen one is copied only if it is written to."""

    def __init__(self, trainable: Mapping[str, Any], modules: Sequence[Any] = ()) -> None:
        self._trainable, self._modules = trainable, modules
        self._before: dict[int, Any] = {}  # values, by the weight's id
        self._undo = ExitStack()

    def before(self, weight: Any) -> Any:
        """Its values from before, if they may have changed."""
        return self._before.get(id(weight), weight)

    def has_moved(self, weight: Any) -> bool:
        return (before := self.before(weight)) is not weight and bool((before != weight).any())

    @contextmanager
    def restoring(self) -> Iterator["Backup"]:
        """Meanwhile, torch's weights start without a gradient."""
        with self._undo, ExitStack() as guards:
            if self._modules:
                self._guard(guards)
            for weight in self._trainable.values():
                self._copy(weight)
            yield self

    def _copy(self, weight: Any) -> None:
        if id(weight) in self._before:
            return
        if isinstance(weight, np.ndarray):
            self._before[id(weight)] = weight.copy()
            self._undo.callback(np.copyto, weight, self._before[id(weight)])
        else:
            self._before[id(weight)] = weight.detach().clone()
            self._undo.callback(weight.data.copy_, self._before[id(weight)])

    def _guard(self, guards: ExitStack) -> None:
        parts = {part: None for module in self._modules for part in module.modules()}
        weights = {id(w): w for part in parts for w in part.parameters(recurse=False)}
        found = [(w, w.data, w.grad, w.requires_grad) for w in weights.values()]
        self._undo.callback(_put_back, found, {part: part.training for part in parts})
        for weight in weights.values():
            weight.grad = None
        for part in parts:
            for buffer in part.buffers(recurse=False):
                if buffer.is_floating_point() or not buffer.ndim:  # statistics, and their counts
                    self._copy(buffer)
        optimisers: set[int] = set()

        def before_a_step(optimiser: Any) -> None:
            if id(optimiser) not in optimisers:
                optimisers.add(id(optimiser))
                self._keep_state(optimiser)
            for weight in held_by(optimiser):  # a fused kernel writes unseen
                if weight.grad is not None:
                    self._copy(weight)

        frozen = (w for w in weights.values() if not w.requires_grad and not w.is_meta)
        guards.enter_context(before_each_step(before_a_step))
        guards.enter_context(_before_writing({_storage(w): w for w in frozen}, self._copy))

    def _keep_state(self, optimiser: Any) -> None:
        """It goes on with a copy, so that its own tensors stay as they are."""
        state, groups = optimiser.state, optimiser.param_groups
        settings, own = [dict(group) for group in groups], dict(state)
        state.update({weight: deepcopy(each) for weight, each in own.items()})

        def put_back() -> None:
            optimiser.state, optimiser.param_groups = state, groups
            for now, before in (state, own), *zip(groups, settings, strict=False):
                now.clear()
                now.update(before)

        self._undo.callback(put_back)


def _put_back(weights: Sequence[tuple[Any, ...]], modes: Mapping[Any, bool]) -> None:
    for weight, data, gradient, is_trainable in weights:
        weight.grad, weight.data = None, data
        weight.grad, weight.requires_grad = gradient, is_trainable
    for module, is_training in modes.items():
        module.training = is_training


def _storage(tensor: Any) -> int:
    """0 for one that has none, such as a sparse tensor."""
    try:
        return int(tensor.untyped_storage().data_ptr())
    except (NotImplementedError, RuntimeError):
        return 0


def _before_writing(watched: dict[int, Any], keep: Callable[[Any], None]) -> Any:
    """A mode that calls `keep` before one of these weights, by its storage, is changed in place."""
    torch = sys.modules["torch"]
    watched.pop(0, None)

    class Watching(torch.overrides.TorchFunctionMode):  # type: ignore[misc, name-defined]
        def __torch_function__(
            self, function: Any, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name = getattr(function, "__name__", "")
            if args and (name == "__setitem__" or name.endswith("_") != name.endswith("__")):
                for target in args[0] if isinstance(args[0], list | tuple) else args[:1]:
                    weight = watched.get(_storage(target)) if torch.is_tensor(target) else None
                    if weight is not None and not _leaves_alone(name, target, args):
                        keep(weight)
            return function(*args, **kwargs or {})

    return Watching() if watched else ExitStack()


def _leaves_alone(name: str, target: Any, args: Sequence[Any]) -> bool:
    """As loading a checkpoint does to a frozen weight."""
    is_same = name == "copy_" and target.equal(args[1].to(target))
    return is_same or name == "requires_grad_"
