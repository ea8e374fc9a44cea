"""The machine that a run has, and what the run records of it."""

import os
import platform
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from redkey_reports.report import Report

if TYPE_CHECKING:
    from redkey.api.candidates import Entry

_PACKAGES = (
    "redkey",
    "numpy",
    "scipy",
    "hypothesis",
    "torch",
    "transformers",
    "jax",
    "onnxruntime",
)


def recorded(entries: Iterable["Entry"] = (), **fields: Any) -> Report:
    """A report of these fields, with the time, the versions and the hardware of `entries`."""
    devices = ", ".join(dict.fromkeys(device for entry in entries for device in entry.devices))
    hardware = _hardware() | ({"device": devices} if devices else {})
    made = datetime.now().astimezone().isoformat(timespec="seconds")
    return Report(made=made, versions=_versions(), hardware=hardware, **fields)


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


def _hardware() -> dict[str, str]:
    processor = platform.machine()
    with suppress(OSError, IndexError):  # only Linux tells the model's name this way
        processor = Path("/proc/cpuinfo").read_text().split("model name\t: ")[1].splitlines()[0]
    return {"system": platform.system(), "processor": processor, "cores": str(os.cpu_count())}
