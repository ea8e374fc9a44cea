"""The process-wide settings of torch and JAX, of which each target has its own."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any, NamedTuple

# torch.backends.NAME, and its default. One that sets others too comes before them.
_BACKENDS = {
    "cudnn.allow_tf32": True,
    "fp32_precision": "none",
    "cuda.matmul.fp32_precision": "none",
    "mkldnn.matmul.fp32_precision": "none",
    "cuda.matmul.allow_fp16_accumulation": False,
    "cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "cudnn.benchmark": False,
    "cudnn.deterministic": False,
    "mkldnn.enabled": True,
}
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math")
_JAX = {"jax_enable_x64": False, "jax_default_matmul_precision": None}
_UNTOLD = object()


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    default: Any


class Settings:
    """One target's. They start as the caller's, and are in force only while they are active."""

    def __init__(self) -> None:
        self._values = _current()

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = _current()
        # Whether gradients are recorded is the engine's choice, and only needs putting back.
        _apply(self._values | {"gradients": outer.get("gradients", True)})
        try:
            yield
        finally:
            self._values = _current()
            _apply(outer)


def _current() -> dict[str, Any]:
    values = {name: _read(setting) for name, setting in _settings()}
    return {name: value for name, value in values.items() if value is not _UNTOLD}


def _apply(values: Mapping[str, Any]) -> None:
    """A framework that was imported after `values` were read had its defaults."""
    for name, setting in _settings():
        wanted = values.get(name, setting.default)
        if _read(setting) != wanted:
            with suppress(AttributeError):  # this release has no such setting
                setting.write(wanted)


def _read(setting: _Setting) -> Any:
    """torch can't tell a device that is absent, nor TF32 if it was set in two ways."""
    with suppress(AssertionError, AttributeError, RuntimeError):
        return setting.read()
    return _UNTOLD


def _settings() -> Iterator[tuple[str, _Setting]]:
    if hasattr(torch := sys.modules.get("torch"), "backends"):  # not a user's own torch.py
        yield from _of_torch(torch)
    if dynamo := sys.modules.get("torch._dynamo"):
        yield from _of_the_compiler(dynamo)
    if config := getattr(sys.modules.get("jax"), "config", None):
        for name, default in _JAX.items():
            read, write = partial(getattr, config, name), partial(config.update, name)
            yield name, _Setting(read, write, default)


def _of_torch(torch: Any) -> Iterator[tuple[str, _Setting]]:
    def set_device(device: str) -> None:  # naming even the CPU would slow every operation down
        torch.set_default_device(None if device == "cpu" else device)

    yield "device", _Setting(lambda: str(torch.get_default_device()), set_device, "cpu")
    yield "dtype", _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
    yield "gradients", _Setting(torch.is_grad_enabled, torch.set_grad_enabled, True)
    read, write = torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    yield "deterministic", _Setting(read, write, False)
    yield "subnormals", _Setting(_flushes_subnormals, torch.set_flush_denormal, False)
    read, write = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield "products", _Setting(read, write, "highest")
    for path, default in _BACKENDS.items():
        *owners, name = path.split(".")
        owner = reduce(lambda outer, inner: getattr(outer, inner, None), owners, torch.backends)
        yield path, _Setting(partial(getattr, owner, name), partial(setattr, owner, name), default)
    for kernel in _ATTENTION_KERNELS:
        read = getattr(torch.backends.cuda, f"{kernel}_sdp_enabled")
        yield kernel, _Setting(read, getattr(torch.backends.cuda, f"enable_{kernel}_sdp"), True)
    for device in "cpu", "cuda", "xpu":
        read, write = torch.is_autocast_enabled, torch.set_autocast_enabled
        yield f"{device} autocast", _Setting(partial(read, device), partial(write, device), False)
        read, write = torch.get_autocast_dtype, torch.set_autocast_dtype
        half = torch.bfloat16 if device == "cpu" else torch.float16
        yield f"{device} half", _Setting(partial(read, device), partial(write, device), half)


def _flushes_subnormals() -> bool:
    """torch sets this for the processor, and can't tell it."""
    return sys.float_info.min / 2 == 0


def _of_the_compiler(dynamo: Any) -> Iterator[tuple[str, _Setting]]:
    """Each can make a compiled function run plain."""
    if hasattr(dynamo, "set_stance"):
        frames = dynamo.eval_frame
        yield "stance", _Setting(lambda: frames._stance.stance, dynamo.set_stance, "default")
    for name in "suppress_errors", "disable":
        read, write = partial(getattr, dynamo.config, name), partial(setattr, dynamo.config, name)
        yield name, _Setting(read, write, False)
