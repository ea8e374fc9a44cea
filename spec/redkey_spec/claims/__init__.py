"""The claims, one file a topic. `causal.no_future` is both a claim's id and its name here.

A rule says what must hold: exactly (it returns where it does), or as one of the `relations`.
A property chooses the inputs, and a judge tells a violation from noise.
"""

import pkgutil
from importlib import import_module

from redkey_spec.claim import CLAIMS

__all__ = ["CLAIMS"]

for _topic in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_topic.name}")
