"""Faults and honest variations of training data: its collators, its pipelines and its losses."""

from collections.abc import Callable
from functools import partial
from typing import Any

from redkey_properties.selftest.catalogue import Specimen, add
from redkey_properties.subjects.base import Subject


def table(build: Callable[[Any], Subject], breaks: str, **rows: tuple[Any, str]) -> None:
    """Faults that differ in one value. Each row has that value for `build`, and what is wrong."""
    for name, (value, description) in rows.items():
        add(Specimen(name, description, partial(build, value), breaks))
