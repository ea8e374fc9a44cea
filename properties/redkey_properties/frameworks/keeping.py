"""Putting a graph of objects back as it was, without copying any of them."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_LONGEST = 10_000  # items: a longer list is data, which training only reads


@contextmanager
def kept(root: Any, looks_into: Callable[[Any], bool]) -> Iterator[None]:
    """Each dict, list and set below `root` gets its items back, and each generator its state.

    An object's attributes are such a dict, if `looks_into` it.
    """
    generator = sys.modules["torch"].Generator
    saved: dict[int, tuple[Any, Any]] = {}
    waiting = [root]
    while waiting:
        item = waiting.pop()
        if item is None or isinstance(item, str | int | float) or id(item) in saved:
            continue
        if isinstance(item, dict):
            saved[id(item)] = item, dict(item)
            waiting += item.values()
        elif isinstance(item, list | set | deque | tuple):
            if len(item) <= _LONGEST:
                saved[id(item)] = item, list(item)
                waiting += item
        elif isinstance(item, generator):
            saved[id(item)] = item, item.get_state()
        elif looks_into(item):
            waiting.append(vars(item))
    try:
        yield
    finally:
        for item, before in saved.values():
            if isinstance(item, generator):
                item.set_state(before)
            elif (item or before) and not isinstance(item, tuple):
                item.clear()
                (item.update if isinstance(item, dict | set) else item.extend)(before)
