"""The little that redkey must know of torch and JAX. Neither is imported unless it is in use."""

import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from redkey_spec.errors import UsageError

# What libraries call the outputs for each token, and those for each row.
OUTPUTS, ANSWERS = ("logits", "last_hidden_state"), ("logits", "sentence_embedding")


def import_optional(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"This needs {module}, which can't be imported ({error}). "
            f'In a clone of redkey, run: pip install ".[{extra}]"'
        ) from error


def hand_over(value: Any, arrays: str, device: Any = None) -> Any:
    """A fresh copy of an array, or of a list of arrays or their tuples, in that framework."""
    if type(value) in (list, tuple) and all(isinstance(item, np.ndarray | tuple) for item in value):
        return type(value)(hand_over(item, arrays, device) for item in value)
    if not isinstance(value, np.ndarray):
        return value
    fresh = np.array(value, order="C")
    if arrays == "torch":
        return import_optional("torch", "hf").from_numpy(fresh).to(device)
    if arrays == "jax":  # which has no use for the device of a torch module behind the function
        jax = import_optional("jax", "jax")
        return jax.device_put(fresh, device if isinstance(device, jax.Device) else None)
    return fresh


def unwrap(value: Any, names: Sequence[str] = OUTPUTS) -> Any:
    """The array inside a model's output object."""
    for name in names:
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


def is_tensor(value: Any, or_indexes: bool = False) -> bool:
    """A plain one of torch's, of real numbers."""
    torch: Any = sys.modules.get("torch")
    is_plain = type(value) is getattr(torch, "Tensor", None) and value.layout == torch.strided
    is_plain = is_plain and not (value.is_meta or value.is_nested)
    return bool(
        is_plain and (value.is_floating_point() or (or_indexes and value.dtype == torch.int64))
    )


def namespace(array: Any) -> Any:
    """torch for a tensor, so that arithmetic stays on its device; or else NumPy."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def widened(array: Any, copy: bool = False) -> Any:
    """In float32 at least."""
    if isinstance(array, np.ndarray):
        return array.astype(np.result_type(array.dtype, np.float32), copy=copy)
    wide = array.dtype if array.element_size() >= 4 else sys.modules["torch"].float32
    return array.detach().to(wide, copy=copy)


def beside(array: Any, other: Any) -> Any:
    """The array in the other's framework, and on its device."""
    if isinstance(other, np.ndarray):
        return array if isinstance(array, np.ndarray) else to_numpy(array)
    return sys.modules["torch"].as_tensor(array, device=other.device)


def is_out_of_memory(error: BaseException) -> bool:
    """Each device has an error of its own, and torch's for the processor is a plain one."""
    words = "out of memory", "can't allocate memory", "resource_exhausted", "failed to allocate"
    is_a_bug = isinstance(
        error, AssertionError | AttributeError | LookupError | TypeError | ValueError
    )
    says_so = not is_a_bug and any(each in str(error).lower() for each in words)
    return isinstance(error, MemoryError) or says_so


def as_numbers(value: Any) -> NDArray[Any] | None:
    """As `to_numpy`, for what may be no array of numbers."""
    try:
        array = to_numpy(value)
    except (TypeError, ValueError, RuntimeError):
        return None
    return array if array.dtype.kind in "fiub" else None


def dtype_name(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")


def is_uninitialised(tensor: Any) -> bool:
    """Whether this is a weight of a lazy torch module, which has no shape until the first call."""
    return "torch" in sys.modules and bool(sys.modules["torch"].nn.parameter.is_lazy(tensor))


def no_gradients() -> AbstractContextManager[Any]:
    return sys.modules["torch"].no_grad() if "torch" in sys.modules else nullcontext()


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
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    try:
        with seeded_torch(seed):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def seeded_torch(seed: int) -> Iterator[None]:
    """On every device. None is started for this: that takes seconds, and memory."""
    torch: Any = sys.modules.get("torch")
    if not hasattr(torch, "default_generator"):
        yield
        return
    with ExitStack() as restore:
        for device in (each for each in (torch.cuda, torch.xpu) if each.is_available()):
            if device.is_initialized():
                restore.callback(device.set_rng_state_all, device.get_rng_state_all())
            else:  # it has no state yet, and takes the last seed that it was given when it starts
                restore.callback(device.manual_seed_all, torch.initial_seed())
            device.manual_seed_all(seed)
        if torch.backends.mps.is_available():
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
            torch.mps.manual_seed(seed)
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        torch.default_generator.manual_seed(seed)
        yield
