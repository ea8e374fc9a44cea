"""Keeping transformers' warnings and progress bars out of a report."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import transformers


@contextmanager
def quietly() -> Iterator[None]:
    """Most of what is tried is unusual, and transformers would say so."""
    levels = {handler: handler.level for handler in logging.getLogger("transformers").handlers}
    for handler in levels:  # far quicker than to set the logger's own level
        handler.setLevel(logging.CRITICAL)
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # not a deprecation
            yield
    finally:
        if bars:
            transformers.logging.enable_progress_bar()
        for handler, level in levels.items():
            handler.setLevel(level)
