"""Which arguments a function takes, whatever it is wrapped in. Nothing here imports torch."""

import inspect
from collections.abc import Iterator, Sequence
from functools import partial
from inspect import Parameter, Signature
from typing import Any

# Where a torch module that only passes its arguments on holds the real one: torch.compile's name,
# and that of DataParallel and DistributedDataParallel.
_WRAPPED_MODULES = ("_orig_mod", "module")

# What other code calls redkey's arguments, the likeliest first.
_MASKS = ("attention_mask", "padding_mask", "pad_mask", "mask", "attn_mask", "input_mask")
_INVERTED_MASKS = ("key_padding_mask", "src_key_padding_mask", "tgt_key_padding_mask")  # torch's
_OTHER_NAMES = {
    "keep": (*_MASKS, *_INVERTED_MASKS),
    "source_keep": (*_MASKS, "source_mask", "src_mask", "src_key_padding_mask"),
    "positions": ("position_ids", "input_pos"),
    "segments": ("token_type_ids", "segment_ids"),
}


def signature_of(function: Any) -> Signature | None:
    """That of the outermost layer that names its arguments. None for native code."""
    own = _own_signature(function)
    if not _passes_on(own) or (inner := _inside(function)) is None:
        return own
    signature = signature_of(inner)
    if signature is None or not isinstance(function, partial):
        return signature

    def stand_in() -> None: ...

    vars(stand_in)["__signature__"] = signature
    return _own_signature(partial(stand_in, *function.args, **function.keywords))


def layers(function: Any) -> Iterator[Any]:
    """The function, then what it wraps, and so on inwards."""
    while function is not None:
        yield function
        function = _inside(function)


def unwrapped(function: Any) -> Any:
    return list(layers(function))[-1]


def is_torchscript(function: Any) -> bool:
    return type(function).__name__ in ("ScriptMethod", "ScriptFunction")


def takes_any_keyword(signature: Signature) -> bool:
    return any(item.kind is Parameter.VAR_KEYWORD for item in signature.parameters.values())


def how_to_pass(argument: str, signature: Signature | None, given: Sequence[str]) -> str:
    """Advice for a function that may well take this argument, but not by its name. Else empty."""
    names = list(signature.parameters)[len(given) :] if signature else []
    if other := next((name for name in _OTHER_NAMES.get(argument, ()) if name in names), None):
        return how_to_rename(other, [argument], given)
    if _passes_on(signature) or (signature and takes_any_keyword(signature)):
        line = _wrapping_line(argument, argument, given)
        return f"Its signature does not show whether it has one. If it has, pass {line}"
    return ""


def how_to_rename(name: str, offered: Sequence[str], given: Sequence[str]) -> str:
    """Advice for an argument that is one of the offered ones under another name. Else empty."""
    for argument in offered:
        if name in _OTHER_NAMES.get(argument, ()):
            return f"If `{name}` means `{argument}`, pass {_wrapping_line(argument, name, given)}"
    return ""


def _wrapping_line(argument: str, name: str, given: Sequence[str]) -> str:
    first, value = ", ".join(given), f"~{argument}" if name in _INVERTED_MASKS else argument
    meaning = f" `{argument}` is true for a real token." if argument.endswith("keep") else ""
    return f"`lambda {first}, {argument}: model({first}, {name}={value})`.{meaning}"


def _inside(function: Any) -> Any:
    """What a wrapper calls, or None if this is no wrapper."""
    if is_torchscript(function):  # its `__wrapped__` is the Python that it was compiled from
        return None
    if isinstance(function, partial):
        return function.func
    if inspect.ismethod(function):
        owner = function.__self__
        ways_in = getattr(owner, "forward", None), getattr(owner, "__call__", None)  # noqa: B004
        return owner if hasattr(owner, "forward") and function in ways_in else None
    attributes = getattr(function, "__dict__", {})
    if "__wrapped__" in attributes:
        return attributes["__wrapped__"]
    children = attributes.get("_modules", {})
    held = next((children[name] for name in _WRAPPED_MODULES if name in children), None)
    return held if held is not None and _passes_on(_own_signature(function)) else None


def _passes_on(signature: Signature | None) -> bool:
    """Whether it is unknown, or begins with *args."""
    if signature is None:
        return True
    kinds = [parameter.kind for parameter in signature.parameters.values()]
    return kinds[:1] == [Parameter.VAR_POSITIONAL]


def _own_signature(function: Any) -> Signature | None:
    # A torch module's own signature is (*args, **kwargs); its `forward` has the names.
    function = getattr(function, "forward", function)
    if is_torchscript(function):
        first = 1 if hasattr(function, "owner") else 0  # a method's schema begins with its module
        return Signature([_scripted(item) for item in function.schema.arguments[first:]])
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    # A method that is written in Rust may list `self` though it is bound.
    listed = [p for p in signature.parameters.values() if p.name != "self"]
    return signature.replace(parameters=listed) if inspect.isbuiltin(function) else signature


def _scripted(argument: Any) -> Parameter:
    kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
    default = argument.default_value if argument.has_default_value() else Parameter.empty
    return Parameter(argument.name, kind, default=default)
