"""The gradients that torch, JAX or autograd derives for a function."""

import warnings
from collections.abc import Sequence
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from redkey_properties.frameworks import dtype_name, import_optional
from redkey_properties.subjects.base import Function, Subject


def backward_of(subject: Subject, function: str, also: Sequence[str] = ()) -> Function:
    """It takes the function's arrays and then the output's gradient, and returns theirs.

    It names the same further arguments as the function, and passes them on. The gradients of
    those in `also` come last, where they are given.
    """

    def backward(*given: Any, **offered: Any) -> Any:
        *arrays, of_output = given
        learned = {name: offered.pop(name) for name in also if name in offered}

        def forward(*varied: Any) -> Any:
            by_name = dict(zip(learned, varied[len(arrays) :], strict=True))
            return getattr(subject, function)(*varied[: len(arrays)], **by_name, **offered)

        return pull_back(subject.arrays, forward, [*arrays, *learned.values()], [of_output])[1]

    names = *subject.CALLS[function].given, "gradient"
    parameters = [Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]
    for name, needed in subject.extras[function].items():
        default = Parameter.empty if needed else None
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
    vars(backward)["__signature__"] = Signature(parameters)
    return backward


def outputs_in(returned: Any) -> list[Any]:
    """A function may return one array, or several in a tuple, a list or a dict, with gaps."""
    if isinstance(returned, dict):
        returned = [returned[key] for key in sorted(returned)]
    if isinstance(returned, tuple | list):
        return [output for each in returned for output in outputs_in(each)]
    return [] if returned is None else [returned]


def pull_back(
    arrays: str, function: Function, given: Sequence[Any], upstream: Sequence[Any]
) -> tuple[list[Any], Sequence[Any]]:
    """The function's outputs, and its arguments' gradients from those of its outputs of floats."""
    differentiate = {"torch": _in_torch, "jax": _in_jax, "numpy": _in_autograd}[arrays]
    outputs, gradients = differentiate(lambda *x: outputs_in(function(*x)), given, upstream)
    return outputs, gradients


def _floats(outputs: Sequence[Any]) -> list[Any]:
    return [each for each in outputs if "float" in dtype_name(each)]


def _in_torch(function: Function, given: Sequence[Any], upstream: Sequence[Any]) -> Any:
    torch = import_optional("torch", "hf")
    with torch.enable_grad():
        leaves = [each.clone().requires_grad_() for each in given]
        # These keep their strides, and are no leaves, so a function may write to them.
        outputs = function(*(each.copy_(leaf) for each, leaf in zip(given, leaves, strict=True)))
        pairs = zip(_floats(outputs), upstream, strict=True)
        traced = [(y, g.to(y)) for y, g in pairs if y.requires_grad]
        if not traced:
            return outputs, [torch.zeros_like(each) for each in leaves]
        ends, of_ends = zip(*traced, strict=True)
        return outputs, torch.autograd.grad(ends, leaves, of_ends, materialize_grads=True)


def _in_jax(function: Function, given: Sequence[Any], upstream: Sequence[Any]) -> Any:
    def traced(*varied: Any) -> Any:
        return _floats(outputs := function(*varied)), outputs

    floats, back, outputs = import_optional("jax", "jax").vjp(traced, *given, has_aux=True)
    return outputs, back([g.astype(y.dtype) for y, g in zip(floats, upstream, strict=True)])


def _in_autograd(function: Function, given: Sequence[Any], upstream: Sequence[Any]) -> Any:
    import autograd  # slow to import, and most runs never need it

    outputs: list[Any] = []

    def traced(*varied: Any) -> Any:
        boxed = function(*varied)
        outputs.extend(np.asarray(autograd.tracer.getval(each)) for each in boxed)
        pairs = zip(boxed, outputs, strict=True)
        return autograd.builtins.list([box for box, y in pairs if y.dtype.kind == "f"])

    with warnings.catch_warnings():  # a gradient that is missing is for the judges
        warnings.filterwarnings("ignore", "Output seems independent")
        back, _ = autograd.make_vjp(traced, tuple(range(len(given))))(*given)
    pairs = zip(_floats(outputs), upstream, strict=True)
    return outputs, back([np.asarray(g, y.dtype) for y, g in pairs])
