"""The gradients that torch or JAX derives for a function."""

from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any

from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.base import Function, Subject


def backward_of(subject: Subject, function: str, also: Sequence[str] = ()) -> Function:
    """It takes the function's arrays and then the output's gradient, and returns theirs.

    It names the same further arguments as the function, and passes them on. The gradients of
    those in `also` come last, where they are given.
    """
    differentiate = _in_torch if subject.arrays == "torch" else _in_jax

    def backward(*given: Any, **offered: Any) -> Any:
        *arrays, of_output = given
        learned = {name: offered.pop(name) for name in also if name in offered}

        def forward(*varied: Any) -> Any:
            by_name = dict(zip(learned, varied[len(arrays) :], strict=True))
            return getattr(subject, function)(*varied[: len(arrays)], **by_name, **offered)

        return differentiate(forward, [*arrays, *learned.values()], of_output)

    names = *subject.CALLS[function].given, "gradient"
    parameters = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
    for name, needed in subject.extras[function].items():
        default = Parameter.empty if needed else None
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
    vars(backward)["__signature__"] = Signature(parameters)
    return backward


def _in_torch(function: Function, given: Sequence[Any], of_output: Any) -> Any:
    torch = import_optional("torch", "hf")
    with torch.enable_grad():
        outputs = function(*(each.requires_grad_() for each in given))
        if not outputs.requires_grad:
            return [torch.zeros_like(each) for each in given]
        return torch.autograd.grad(outputs, given, of_output.to(outputs), materialize_grads=True)


def _in_jax(function: Function, given: Sequence[Any], of_output: Any) -> Any:
    outputs, pull_back = import_optional("jax", "jax").vjp(function, *given)
    return pull_back(of_output.astype(outputs.dtype))
