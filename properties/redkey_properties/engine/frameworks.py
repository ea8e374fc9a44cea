"""The little that redkey must know of torch and JAX. Neither is imported unless it is in use."""

import random
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from redkey_spec.errors import import_optional


def hand_over(value: Any, arrays: str, device: Any = None) -> Any:
    """A fresh copy of an array, or of a list of arrays or their tuples, in that framework."""
    if type(value) in (list, tuple) and all(isinstance(item, np.ndarray | tuple) for item in value):
        return type(value)(hand_over(item, arrays, device) for item in value)
    if not isinstance(value, np.ndarray):
        return value
    fresh = np.array(value, order="C")
    if arrays == "torch":
        return import_optional("torch", "hf").from_numpy(fresh).to(device)
    return import_optional("jax.numpy", "jax").asarray(fresh) if arrays == "jax" else fresh


def unwrap(value: Any) -> Any:
    """The array inside a model's output object."""
    for name in ("logits", "last_hidden_state"):
        inner = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
        if inner is not None:
            return inner
    return value


def to_numpy(value: Any) -> NDArray[Any]:
    """A copy of any array-like: the subject may write to its own buffer again."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        return np.array((value.float() if dtype_name(value) == "bfloat16" else value).numpy())
    return np.array(value, np.float32 if dtype_name(value) == "bfloat16" else None)


def dtype_name(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def is_uninitialised(tensor: Any) -> bool:
    """Whether this is a weight of a lazy torch module, which has no shape until the first call."""
    return "torch" in sys.modules and bool(sys.modules["torch"].nn.parameter.is_lazy(tensor))


def no_gradients() -> AbstractContextManager[Any]:
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext()


def reset_defaults() -> bool:
    """Undo what a script often sets for all of torch, and would thus set for the next target.

    Returns whether the default dtype or device had been changed.
    """
    torch = sys.modules.get("torch")
    if not torch:
        return False
    # A default device is a torch function mode. Asking for the device raises if it is absent.
    has_device = torch.overrides.has_torch_function([torch.empty(0, device="cpu")])
    changed = has_device or torch.get_default_dtype() != torch.float32
    torch.set_default_dtype(torch.float32)
    torch.set_default_device(None)
    torch.set_grad_enabled(True)
    return bool(changed)


@contextmanager
def one_thread() -> Iterator[None]:
    """More threads only slow small products down, and could round them differently."""
    torch = sys.modules.get("torch")
    with ExitStack() as restore:
        if torch:
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        restore.enter_context(threadpool_limits(1))
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of random, NumPy and torch, and put them back afterwards."""
    torch = sys.modules.get("torch")
    generators = [torch.default_generator, *torch.cuda.default_generators] if torch else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_states = [generator.get_state() for generator in generators]
    random.seed(seed)
    np.random.seed(seed % 2**32)
    for generator in generators:
        generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
