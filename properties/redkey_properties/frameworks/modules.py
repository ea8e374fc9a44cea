"""The torch modules behind a function. Nothing here imports torch."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from types import CodeType, ModuleType
from typing import Any

from redkey_properties.frameworks.signatures import is_torchscript, layers, unwrapped

_MOST_HELD = 256  # items of one holder that are looked at: a list may be a data set


def torch_modules(function: Any) -> list[Any]:
    """The torch modules that a function is, or refers to, directly or through one holder.

    They come without their wrappers, whose own mode changes nothing.
    """
    if "torch" not in sys.modules:
        return []
    module = sys.modules["torch"].nn.Module
    bare = (unwrapped(item) for item in near(function) if isinstance(item, module))
    return list({id(item): item for item in bare}.values())


def compiles_statically(function: Any) -> bool:
    """Whether it is seen to use `torch.compile(dynamic=False)`."""
    if "torch._dynamo" not in sys.modules:
        return False
    parts = [part for module in torch_modules(function) for part in module.modules()]
    found = [item for item in (*near(function), *parts) if callable(item)]
    found += [getattr(part, "_compiled_call_impl", None) for part in parts]
    compiled = (getattr(item, "forward", item) for item in found)
    contexts = (item for wrapper in compiled for item in _referred_to(wrapper))
    context = sys.modules["torch._dynamo.eval_frame"].OptimizeContext
    return any(getattr(c, "_dynamic", None) is False for c in contexts if isinstance(c, context))


def near(function: Any) -> list[Any]:
    """All that a function is, or refers to, directly or through one holder."""
    module = sys.modules["torch"].nn.Module
    found = [item for layer in layers(function) for item in _referred_to(layer)]
    found += [unwrapped(item) for item in found if callable(item)]
    holders = [item for item in found if not isinstance(item, module | ModuleType | type)]
    return found + [held for holder in holders for held in _held_by(holder)]


def _held_by(holder: Any) -> Iterable[Any]:
    if type(holder) in (list, tuple):
        return islice(holder, _MOST_HELD)
    named: dict[Any, Any] = holder if type(holder) is dict else getattr(holder, "__dict__", {})
    return islice(named.values(), _MOST_HELD)


def stored_weights(module: Any) -> Iterator[tuple[str, Any]]:
    """Its parameters by name. For an offloaded one, what accelerate keeps aside in memory."""
    for name, weight in module.named_parameters():
        owner, _, leaf = name.rpartition(".")
        yield (
            name,
            _set_aside(module.get_submodule(owner), leaf, weight) if weight.is_meta else weight,
        )


def _set_aside(module: Any, name: str, placeholder: Any) -> Any:
    hook = getattr(module, "_hf_hook", None)
    for each in getattr(hook, "hooks", [hook]):
        store: Any = getattr(each, "weights_map", None)
        if hasattr(store, "prefix"):
            in_memory = getattr(store.dataset, "state_dict", store.dataset)  # the rest is on disk
            return in_memory.get(store.prefix + name, placeholder)
    return placeholder


def has_a_fast_path(function: Any) -> bool:
    """Whether it is seen to use torch's own attention, which has other code for inference."""
    parts = (part for module in torch_modules(function) for part in module.modules())
    return any(
        isinstance(part, sys.modules["torch"].nn.MultiheadAttention) and part.batch_first
        for part in parts
    )


@contextmanager
def without_the_fast_path() -> Iterator[None]:
    """torch's attention runs the code that it trains with."""
    switch = sys.modules["torch"].backends.mha
    before = switch.get_fastpath_enabled()
    switch.set_fastpath_enabled(False)
    try:
        yield
    finally:
        switch.set_fastpath_enabled(before)


@contextmanager
def in_eval_mode(modules: Iterable[Any]) -> Iterator[None]:
    """Afterwards, just the parts that were in training mode are so again."""
    training = [part for module in modules for part in module.modules() if part.training]
    try:
        for part in training:
            part.training = False
        yield
    finally:
        for part in training:
            part.training = True


def _referred_to(function: Any) -> list[Any]:
    found = [function, getattr(function, "__self__", None)]
    if isinstance(function, partial):
        found += [*function.args, *function.keywords.values()]
    if is_torchscript(function) and hasattr(function, "owner"):
        found.append(sys.modules["torch"].jit._recursive.wrap_cpp_module(function.owner))
    if inspect.isfunction(function):
        with suppress(ValueError):  # a name in the closure that is not bound yet
            found += inspect.getclosurevars(function).nonlocals.values()
        found += map(function.__globals__.get, names_in(function.__code__))
    return found


def names_in(code: CodeType) -> Iterator[str]:
    """With those of its comprehensions and lambdas, which `getclosurevars` misses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def device_of(function: Any) -> Any:
    """Where its inputs belong. Offloaded weights are nowhere, and their hooks move the inputs."""
    modules = torch_modules(function)
    offloaded = any(hasattr(part, "_hf_hook") for module in modules for part in module.modules())
    weights = (weight for module in modules for weight in module.parameters())
    return next((weight.device for weight in weights if not (offloaded and weight.is_meta)), None)


def device_type(function: Any) -> str:
    """Such as "cuda". A function without torch weights runs on the "cpu"."""
    return getattr(device_of(function), "type", "cpu")
