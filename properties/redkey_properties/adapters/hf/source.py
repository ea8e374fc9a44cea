"""What a transformers model's own code mentions, where its configuration does not tell."""

from inspect import unwrap
from typing import Any


def names_in_forward(model: Any) -> set[str]:
    """The functions and attributes that any `forward` of its modules names, and its strings."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    forwards = (unwrap(vars(own)["forward"]) for own in classes if "forward" in vars(own))
    codes = [forward.__code__ for forward in forwards if hasattr(forward, "__code__")]
    items = (item for code in codes for item in (*code.co_names, *code.co_consts))
    return {item for item in items if isinstance(item, str)}


def reads_setting(model: Any, key: str) -> bool:
    """Whether some module keeps this key of the configuration, or names it as it runs."""
    return any(key in vars(module) for module in model.modules()) or key in names_in_forward(model)
