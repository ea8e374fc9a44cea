"""The backward pass of a torch or JAX function."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from redkey_properties.engine import frameworks
from redkey_properties.engine.context import ProbeContext
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.registry import probe
from redkey_properties.probes.attention.cases import SLOPES, AttentionCase
from redkey_properties.probes.attention.noise import ROUNDINGS, departure
from redkey_properties.probes.attention.runner import AttentionRunner
from redkey_properties.probes.attention.search import Search
from redkey_properties.probes.attention.values import failure, with_features
from redkey_spec.attention_equation import AttentionInputs, Rounding, derivatives
from redkey_spec.claims import attention
from redkey_spec.errors import import_optional
from redkey_spec.inputs import Floats
from redkey_spec.relations import Same
from redkey_spec.results import Verdict
from redkey_spec.subjects.attention import Attention

_LEAST = 0.25  # a gradient may be 0 by cancellation, and its rounding then is not


def _in_torch(attend: Callable[..., Any], given: list[Any], of_output: Any) -> Any:
    torch = import_optional("torch", "hf")
    with torch.enable_grad():
        outputs = attend(*(each.requires_grad_() for each in given))
        if not outputs.requires_grad:
            return [torch.zeros_like(each) for each in given]
        of_output = torch.as_tensor(of_output).to(outputs)
        return torch.autograd.grad(outputs, given, of_output, materialize_grads=True)


def _in_jax(attend: Callable[..., Any], given: list[Any], of_output: Any) -> Any:
    outputs, pull_back = import_optional("jax", "jax").vjp(attend, *given)
    return pull_back(import_optional("jax.numpy", "jax").asarray(of_output, outputs.dtype))


def _measure(runner: AttentionRunner, inputs: AttentionInputs, of_output: Floats) -> list[Floats]:
    subject = runner.subject
    differentiate = _in_torch if subject.arrays == "torch" else _in_jax

    def backward(*given: Any, keep: Any = None, bias: Any = None, scale: Any = None) -> Any:
        offered = {"keep": keep, "bias": bias, "scale": scale}
        offered = {name: item for name, item in offered.items() if item is not None}
        return differentiate(lambda *x: subject.attend(*x, **offered), list(given), of_output)

    context = runner.context.for_subject(replace(subject, attend=backward))
    found = context.call("attend", *runner.given(inputs), **runner.offered(inputs))
    return [frameworks.to_numpy(each).astype(float) for each in found]


def _asks(subject: Attention) -> str:
    return "" if subject.gradients else "For a torch or JAX function, declare gradients=True."


@probe(attention.gradients, Attention, needs=_asks)
def gradients(context: ProbeContext[Attention]) -> Finding:
    runner, subject = AttentionRunner(context), context.subject
    # The equation has the bias after the cap, and so have its derivatives.
    takes_bias = context.verdict(attention.bias) is Verdict.PASS

    def with_everything(shape: AttentionCase) -> list[AttentionCase]:
        case = replace(with_features(subject, shape), scores=SLOPES[shape.seed // 3 % 3])
        scale = 0.7 if subject.accepts("attend", "scale") and shape.seed % 4 == 1 else None
        return [replace(case, bias=takes_bias and shape.seed % 5 < 2, scale=scale)]

    def agrees(case: AttentionCase) -> Finding | None:
        inputs, rng = runner.inputs(case), np.random.default_rng([context.seed, case.seed, 1])
        of_output = ROUNDINGS[subject.precision](rng.standard_normal(inputs.query.shape))
        pairs = attention.gradients(subject, inputs, of_output, _measure(runner, inputs, of_output))
        for index, (name, same) in enumerate(zip(("query", "key", "value"), pairs, strict=True)):

            def noise(rounded: Rounding, index: int = index) -> Same:
                emulated = derivatives(subject, inputs, of_output, rounded)
                return Same(emulated[index], pairs[index].other)

            # Each weight's gradient is a difference of two sums over the width.
            terms = max(case.queries * case.group, case.keys) * case.width
            if found := departure(same, subject.precision, terms, noise, _LEAST):
                return failure(case, same, found, f"the gradient of {name}")
        return None

    return Search(runner, agrees, with_everything, explains=False).run()
