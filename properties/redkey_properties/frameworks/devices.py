"""Devices: finding one by its name, its memory, and taking turns on it."""

import gc
import os
import sys
from collections.abc import Collection
from math import inf
from typing import Any
from weakref import WeakKeyDictionary

from redkey_properties.frameworks import import_optional
from redkey_spec.errors import UsageError

# The checkpoints that redkey itself put on an accelerator, each with that device.
_HOMES: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def torch_device(name: Any = None) -> Any:
    """The device of that name, which must be there. By default torch's accelerator, or the CPU."""
    torch = import_optional("torch", "hf")
    try:
        return torch.empty(1, device=_accelerator(torch) if name is None else name).device
    except Exception as error:  # each backend is missed in its own way
        cause = str(error).partition("\n")[0].partition(". ")[0].removesuffix(".")
        at_hand = " or ".join(map(repr, dict.fromkeys([_accelerator(torch), "cpu"])))
        raise UsageError(
            f"torch {torch.__version__} can't use the device {name!r} ({cause:.200}). "
            f"Name another, such as {at_hand}."
        ) from None


def _accelerator(torch: Any) -> str:
    if not hasattr(torch, "accelerator"):  # before torch 2.6
        return "cuda" if torch.cuda.is_available() else "cpu"
    has_one = torch.accelerator.is_available()
    return str(torch.accelerator.current_accelerator()) if has_one else "cpu"


def jax_device(name: Any) -> Any:
    """Such as "gpu" or "gpu:1"."""
    jax = import_optional("jax", "jax")
    if isinstance(name, jax.Device):
        return name
    platform, _, index = str(name).partition(":")
    try:
        return dict(enumerate(jax.devices(platform)))[int(index or 0)]
    except (RuntimeError, LookupError, ValueError):
        at_hand = ", ".join(f"'{each.platform}:{each.id}'" for each in jax.devices())
        raise UsageError(f"JAX has no device {name!r}. It has {at_hand}.") from None


def described(device: Any) -> str:
    """Such as `cuda:0 (NVIDIA H100)`, for a device of torch or JAX."""
    name_of = getattr(_backend(device), "get_device_name", None)
    make = name_of(device) if name_of else getattr(device, "device_kind", "cpu")
    return str(device) if make == "cpu" else f"{device} ({make})"


def _backend(device: Any) -> Any:
    """Such as `torch.cuda`, if there is one."""
    return getattr(sys.modules.get("torch"), getattr(device, "type", ""), None)


def memory_of(device: Any = None) -> float:
    """In bytes: what is free on a device that has its own, or else all of the machine's."""
    if hasattr(backend := _backend(device), "mem_get_info"):
        backend.empty_cache()
        return float(backend.mem_get_info(device)[0])
    if not hasattr(os, "sysconf"):
        return inf
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def room_for(size: float, device: Any) -> bool:
    """Whether so many bytes fit. If that is close, the checkpoints that are there make way."""
    if device.type != "cpu" and 2 * size > memory_of(device):
        gc.collect()
        _set_aside(list(_HOMES))
    return size <= memory_of(device)


def place(model: Any, device: Any) -> Any:
    """The model on that device, where it takes turns with the others that were placed."""
    model.to(device)
    if device.type != "cpu":
        _HOMES[model] = device
    return model


def is_occupied() -> bool:
    return bool(_HOMES)


def take_turn(modules: Collection[Any]) -> None:
    """The checkpoints that hold these modules get their device. The rest wait in main memory."""
    due = [model for model in _HOMES if any(part in modules for part in model.modules())]
    if due:
        _set_aside([model for model in _HOMES if model not in due])
    for model in due:
        model.to(_HOMES[model])


def _set_aside(models: Collection[Any]) -> None:
    for model in models:
        if _HOMES[model].type != "meta":  # which takes no room, and has no values to move
            model.to("cpu")
