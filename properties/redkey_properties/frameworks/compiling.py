"""Keeping what `torch.compile` wraps compiled. After a few shapes, torch would run it plain."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

# Where a function has a limit of its own, reaching it is an error rather than a silent fall back.
_NO_LIMIT = {
    "cache_size_limit": sys.maxsize,
    "accumulated_cache_size_limit": sys.maxsize,
    "fail_on_recompile_limit_hit": True,
}


def every_shape() -> AbstractContextManager[Any]:
    config = sys.modules.get("torch._dynamo.config")
    if config is None:
        return nullcontext()
    patch: AbstractContextManager[Any] = config.patch(
        {key: value for key, value in _NO_LIMIT.items() if hasattr(config, key)}
    )
    return patch


def forget() -> None:
    """torch never returns to a function that it gave up, and our shapes would use up its limit."""
    utilities = sys.modules.get("torch._dynamo.utils")
    if utilities and utilities.counters["frames"]:
        sys.modules["torch"].compiler.reset()
