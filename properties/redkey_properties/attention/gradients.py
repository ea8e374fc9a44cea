"""The backward pass: one that is given, or that torch or JAX derives."""

from dataclasses import replace
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from redkey_properties import frameworks
from redkey_properties.attention.cases import SLOPES, AttentionCase
from redkey_properties.attention.noise import ROUNDINGS, departure, float32_noise
from redkey_properties.attention.runner import AttentionRunner, attention_probe
from redkey_properties.attention.search import Search
from redkey_properties.attention.values import failure, with_features
from redkey_properties.data.returned import parts, same_shape
from redkey_properties.engine.findings import Finding
from redkey_properties.engine.trial import Trial
from redkey_properties.frameworks import import_optional
from redkey_properties.subjects.attention import Attention
from redkey_properties.subjects.base import Function
from redkey_spec.attention_equation import AttentionInputs, Rounding, derivatives
from redkey_spec.claims import attention
from redkey_spec.inputs import Floats
from redkey_spec.relations import Same
from redkey_spec.results import Verdict

_NAMES = "query", "key", "value"
_CANCELLATION = 64  # times the forward noise: a score's gradient is a difference of large sums
_LEAST = 0.25  # a gradient may be 0 by cancellation, and its rounding then is not


def _in_torch(attend: Function, given: list[Any], of_output: Any) -> Any:
    torch = import_optional("torch", "hf")
    with torch.enable_grad():
        outputs = attend(*(each.requires_grad_() for each in given))
        if not outputs.requires_grad:
            return [torch.zeros_like(each) for each in given]
        return torch.autograd.grad(outputs, given, of_output.to(outputs), materialize_grads=True)


def _in_jax(attend: Function, given: list[Any], of_output: Any) -> Any:
    outputs, pull_back = import_optional("jax", "jax").vjp(attend, *given)
    return pull_back(of_output.astype(outputs.dtype))


def _with_backward(subject: Attention) -> Attention:
    if subject.backward:
        return subject
    differentiate = _in_torch if subject.arrays == "torch" else _in_jax

    def backward(query: Any, key: Any, value: Any, gradient: Any, **offered: Any) -> Any:
        return differentiate(partial(subject.attend, **offered), [query, key, value], gradient)

    parameters = [Parameter(n, Parameter.POSITIONAL_ONLY) for n in subject.CALLS["backward"].given]
    for name, needed in subject.extras["attend"].items():
        default = Parameter.empty if needed else None
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default))
    vars(backward)["__signature__"] = Signature(parameters)
    return replace(subject, backward=backward)


def _measure(runner: AttentionRunner, inputs: AttentionInputs, of_output: Floats) -> list[Floats]:
    given = *runner.given(inputs), runner.in_precision(of_output)
    returned = runner.trial.call("backward", *given, **runner.offered(inputs, "backward"))
    found = [frameworks.to_numpy(each) for each in parts(returned, *_NAMES)]
    for name, gradient in zip(_NAMES, found, strict=True):
        same_shape(**{name: getattr(inputs, name), "its gradient": gradient})
    return [gradient.astype(float) for gradient in found]


def _asks(subject: Attention) -> str:
    advice = "Declare gradients=True for a torch or JAX function, or give `backward=`."
    return "" if subject.gradients or subject.backward else advice


@attention_probe(attention.gradients, needs=_asks)
def gradients(trial: Trial[Attention]) -> Finding:
    subject = _with_backward(trial.subject)
    runner, takes = AttentionRunner(trial.for_subject(subject)), subject.extras["backward"]
    # The derivatives are those of a bias that is added after the cap.
    takes_bias = "bias" in takes and trial.verdict(attention.bias) is not Verdict.VARIANT

    def with_everything(shape: AttentionCase) -> list[AttentionCase]:
        case = with_features(subject, shape, "backward")
        scale = 0.7 if "scale" in takes and shape.seed % 4 == 1 else None
        slope, bias = SLOPES[shape.seed // 3 % 3], takes_bias and shape.seed % 5 < 2
        cases = [replace(case, scores=slope, bias=bias, scale=scale)]
        if subject.softcap and shape.seed % 5 == 0:  # on ordinary scores the cap's slope is near 1
            cases.append(replace(case, scores="tied", size=subject.softcap))
        return cases

    def agrees(case: AttentionCase) -> Finding | None:
        inputs, rng = runner.inputs(case), np.random.default_rng([trial.seed, case.seed, 1])
        of_output = ROUNDINGS[subject.precision](rng.standard_normal(inputs.query.shape))
        pairs = attention.gradients(subject, inputs, of_output, _measure(runner, inputs, of_output))
        for index, (name, same) in enumerate(zip(_NAMES, pairs, strict=True)):

            def noise(rounded: Rounding, index: int = index) -> Same:
                emulated = derivatives(subject, inputs, of_output, rounded)
                return Same(emulated[index], pairs[index].other)

            least_noise = _CANCELLATION * float32_noise(subject, inputs)
            if found := departure(same, subject.precision, least_noise, _LEAST, noise):
                return failure(case, same, found, f"the gradient of {name}")
        return None

    return Search(runner, agrees, with_everything, explains=False).run()
